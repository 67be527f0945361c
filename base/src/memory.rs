//! How much memory this host gives the process.

use std::fs;
use std::path::Path;

/// Assumed where the system does not say.
const UNKNOWN_MEMORY: u64 = 64 << 30;

/// The machine's memory, or the limit of its container or its Slurm job if that is less.
pub fn host_memory() -> u64 {
    memory(|path| fs::read_to_string(path).ok())
}

fn memory(read: impl Fn(&Path) -> Option<String>) -> u64 {
    let total = read(Path::new("/proc/meminfo")).and_then(|text| {
        let kib = text.lines().find_map(|line| line.strip_prefix("MemTotal:"))?.split_whitespace().next()?;
        kib.parse::<u64>().ok()?.checked_mul(1024)
    });
    let mut least = total.unwrap_or(UNKNOWN_MEMORY);
    let memberships = read(Path::new("/proc/self/cgroup")).unwrap_or_default();
    let mounts = read(Path::new("/proc/self/mountinfo")).unwrap_or_default();
    for hierarchy in mounts.lines().filter_map(Hierarchy::parse) {
        // The limit of every cgroup above ours binds too. Slurm sets it on the job and the step, and not on the task.
        for cgroup in hierarchy.own_cgroup(&memberships).unwrap_or(Path::new("")).ancestors() {
            let text = read(&hierarchy.mount_point.join(cgroup).join(hierarchy.limit_file()));
            let limit = text.and_then(|text| text.trim().parse().ok());
            least = least.min(limit.unwrap_or(u64::MAX));
        }
    }
    least
}

/// A mounted tree of cgroups that may limit memory.
struct Hierarchy<'a> {
    is_v2: bool,
    /// The cgroup that appears at the mount point. In a container, that is often the container's own.
    root: &'a Path,
    mount_point: &'a Path,
}

impl<'a> Hierarchy<'a> {
    /// From a line of `mountinfo`: `ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS`.
    fn parse(line: &'a str) -> Option<Self> {
        let (mount, file_system) = line.split_once(" - ")?;
        let is_v2 = file_system.starts_with("cgroup2 ");
        let is_v1 = file_system.starts_with("cgroup ") && has_memory(file_system.rsplit(' ').next()?);
        let mut paths = mount.split(' ').skip(3).map(Path::new);
        (is_v1 || is_v2).then_some(Self { is_v2, root: paths.next()?, mount_point: paths.next()? })
    }

    /// The path from the mount point to this process's cgroup. Each line of `memberships` is `ID:CONTROLLERS:PATH`.
    fn own_cgroup<'b>(&self, memberships: &'b str) -> Option<&'b Path> {
        memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let is_ours = if self.is_v2 { controllers.is_empty() } else { has_memory(controllers) };
            Path::new(path).strip_prefix(self.root).ok().filter(|_| is_ours)
        })
    }

    fn limit_file(&self) -> &'static str {
        if self.is_v2 { "memory.max" } else { "memory.limit_in_bytes" }
    }
}

fn has_memory(controllers: &str) -> bool {
    controllers.split(',').any(|controller| controller == "memory")
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    const V2: &str = "30 25 0:26 / /cgroup rw shared:4 - cgroup2 cgroup2 rw";
    const V1: &str =
        "31 25 0:27 / /cgroup/cpu rw - cgroup cgroup rw,cpu\n32 25 0:28 / /cgroup/memory rw - cgroup cgroup rw,memory";

    /// On a machine with 1024 bytes.
    fn memory(mounts: &str, memberships: &str, limits: &[(&str, &str)]) -> u64 {
        let system = [
            ("/proc/meminfo", "MemTotal: 1 kB\n"),
            ("/proc/self/mountinfo", mounts),
            ("/proc/self/cgroup", memberships),
        ];
        let files = [&system, limits].concat();
        super::memory(|path| files.iter().find(|file| Path::new(file.0) == path).map(|file| file.1.to_owned()))
    }

    #[test]
    fn the_least_limit_of_the_cgroups_around_the_process_counts() {
        let slurm = [
            ("/cgroup/job_7/memory.max", "600\n"),
            ("/cgroup/job_7/step_0/memory.max", "500\n"),
            ("/cgroup/job_7/step_0/task_1/memory.max", "max\n"),
            ("/cgroup/job_8/memory.max", "100\n"),
        ];
        assert_eq!(memory(V2, "0::/job_7/step_0/task_1\n", &slurm), 500);
        assert_eq!(memory(V2, "0::/job_7/step_1/task_1\n", &slurm), 600);
        assert_eq!(memory(V2, "0::/user.slice\n", &slurm), 1024);
        assert_eq!(memory(V2, "0::/\n", &[("/cgroup/memory.max", "300\n")]), 300);

        let slurm = [
            ("/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("/cgroup/memory/job_7/memory.limit_in_bytes", "400\n"),
        ];
        assert_eq!(memory(V1, "5:cpu:/other\n4:memory:/job_7/step_0\n0::/\n", &slurm), 400);

        let container = "32 25 0:28 /docker/a /cgroup/memory ro - cgroup cgroup rw,memory";
        assert_eq!(memory(container, "4:memory:/docker/a\n", &[("/cgroup/memory/memory.limit_in_bytes", "200")]), 200);
        assert_eq!(memory("", "", &[]), 1024);
    }
}
