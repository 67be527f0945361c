//! Where rank 0 is reached, and on which of its host's addresses it must listen for that.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};

use shardwright_ir::Error;

use crate::environment::Environment;

pub(super) const PORT: &str = "SHARDWRIGHT_PORT";
/// From PyTorch's port to ours. The ports of jobs that share a host are often neighbours, or round numbers.
const OFFSET: u16 = 137;

/// How many hosts the launcher says that a job has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hosts {
    One,
    Several,
    Unknown,
}

pub(crate) struct Place {
    host: String,
    port: u16,
    /// Whether all ranks are on this host, so that nothing need listen beyond loopback.
    is_local: bool,
}

impl Place {
    /// None unless the environment names a host and a port, as PyTorch's launchers do.
    pub(crate) fn read(environment: &Environment, hosts: Hosts) -> Result<Option<Self>, Error> {
        // PyTorch's own store has MASTER_PORT.
        let (name, offset) = if environment.has(PORT) { (PORT, 0) } else { ("MASTER_PORT", OFFSET) };
        let (Some(host), Some(text)) = (environment.text("MASTER_ADDR"), environment.text(name)) else {
            return Ok(None);
        };
        let port = text.parse::<u16>().ok().filter(|&port| port > 0).and_then(|port| port.checked_add(offset));
        let port = port.ok_or_else(|| {
            Error::new(format!("{name} is `{text}`")).with_help(format!("give a port from 1 to {}", u16::MAX - offset))
        })?;
        let host = host.trim_matches(['[', ']']).to_owned();
        let names_loopback = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        let is_local = hosts == Hosts::One || hosts == Hosts::Unknown && names_loopback;
        Ok(Some(Self { host, port, is_local }))
    }

    /// The address at which this process reaches rank 0.
    pub(super) fn address(&self) -> io::Result<SocketAddr> {
        if self.is_local {
            return Ok((Ipv4Addr::LOCALHOST, self.port).into());
        }
        let all = (&*self.host, self.port).to_socket_addrs()?;
        all.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| io::Error::other("the host has no address"))
    }

    /// Opens rank 0's port.
    pub(super) fn listen(&self) -> io::Result<TcpListener> {
        let address = self.address_to_listen_on()?;
        match TcpListener::bind(address) {
            // The address is one that only leads to this host, as under NAT.
            Err(error) if error.kind() == ErrorKind::AddrNotAvailable && !self.is_local => {
                TcpListener::bind(on_all_interfaces(address))
            }
            outcome => outcome,
        }
    }

    fn address_to_listen_on(&self) -> io::Result<SocketAddr> {
        let address = self.address()?;
        // Other hosts then use an address that is not known here. Debian gives a host's own name a loopback address.
        let is_unreachable = address.ip().is_loopback() && !self.is_local;
        Ok(if is_unreachable { on_all_interfaces(address) } else { address })
    }
}

fn on_all_interfaces(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, address.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, address.port()).into(),
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {} of {}", self.port, self.host)
    }
}

#[cfg(test)]
mod tests {
    use super::{Environment, Hosts, Place};

    /// It only works the addresses out, and opens no socket.
    #[test]
    fn rank_0_listens_on_all_interfaces_only_if_it_cannot_know_which_the_others_use() {
        let cases = [
            ("192.0.2.1", Hosts::One, "127.0.0.1:1137"),
            ("192.0.2.1", Hosts::Several, "192.0.2.1:1137"),
            ("192.0.2.1", Hosts::Unknown, "192.0.2.1:1137"),
            ("[2001:db8::1]", Hosts::Several, "[2001:db8::1]:1137"),
            ("localhost", Hosts::Unknown, "127.0.0.1:1137"),
            ("::1", Hosts::Unknown, "127.0.0.1:1137"),
            ("127.0.1.1", Hosts::Several, "0.0.0.0:1137"),
            ("::1", Hosts::Several, "[::]:1137"),
        ];
        for (host, hosts, expected) in cases {
            let environment = Environment::parse(&format!("MASTER_ADDR={host} MASTER_PORT=1000"));
            let place = Place::read(&environment, hosts).unwrap().unwrap();
            assert_eq!(place.address_to_listen_on().unwrap().to_string(), expected, "{host} {hosts:?}");
        }
    }
}
