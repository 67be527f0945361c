//! Why no deployment meets a question, and the best that can be had.

use shardwright_base::{Error, ErrorKind};
use shardwright_comm::{format_bytes, format_seconds};
use shardwright_serving::{Answer, Choices, Demand, Limits, Server, Service, Space};

use super::SizeOptions;

fn no_fit(cause: String, help: String) -> Error {
    Error::new(ErrorKind::NoFit, cause).help(help)
}

/// A value for a flag that is at least so many seconds, to three digits.
fn at_least(seconds: f64) -> String {
    format_seconds(seconds * 1.006).replace(' ', "").replace('µ', "u")
}

pub(super) fn no_answer(server: &dyn Server, service: &Service, space: &Space<'_>, options: &SizeOptions) -> Error {
    let demand = options.demand();
    let Some(cheapest) = space.best(demand, Limits::default()) else {
        return no_replica(server, service, space, options);
    };
    let asked = options.limits();
    let most = options.gpu_limit();
    let on_more_gpus = space.best(demand, asked);
    if cheapest.gpus() > most {
        return too_few_gpus(space, options, on_more_gpus.unwrap_or(cheapest));
    }
    let place = if options.rate.is_none() || options.most_gpus.is_some() {
        format!(" on {}", options.cluster)
    } else {
        String::new()
    };
    let of = |answer: &Answer| match answer.pool.point.concurrency {
        1 => format!("with {} and one request at a time", answer.pool.replica),
        requests => format!("with {} and {requests} requests on a replica", answer.pool.replica),
    };
    let quickest_start = space.tightest(demand, most, |ttft| Limits { ttft: Some(ttft), tpot: None });
    let late = quickest_start.filter(|answer| asked.ttft.is_some_and(|ttft| answer.ttft > ttft));
    // The second limit is sought beside a first that can be met.
    let ttft = late.map(|answer| 1.001 * answer.ttft).or(asked.ttft);
    let quickest = space.tightest(demand, most, |tpot| Limits { ttft, tpot: Some(tpot) });
    let slow = quickest.filter(|answer| asked.tpot.is_some_and(|tpot| answer.tpot > tpot));

    let mut limits = Vec::new();
    let mut lines = String::new();
    let mut flags = Vec::new();
    if let Some((answer, asked)) = late.zip(asked.ttft) {
        limits.push(format!("--ttft {}", format_seconds(asked)));
        let how = answer.prefill.map_or_else(|| of(&answer), |pool| format!("with a prefill pool of {}", pool.replica));
        lines += &format!("\n  the least time to first token is {}, {how}", format_seconds(answer.ttft));
        flags.push(format!("--ttft {}", at_least(answer.ttft)));
    }
    if let Some((answer, asked)) = slow.zip(asked.tpot) {
        limits.push(format!("--tpot {}", format_seconds(asked)));
        let beside = if ttft.is_some() { " within that --ttft" } else { "" };
        lines += &format!("\n  the least time per token{beside} is {}, {}", format_seconds(answer.tpot), of(&answer));
        flags.push(format!("--tpot {}", at_least(answer.tpot)));
    }
    let other = match on_more_gpus {
        Some(answer) => format!("{} GPUs, which meet the limits", answer.gpus()),
        None if options.concurrency.is_some() => "fewer clients or more GPUs".to_owned(),
        None => "narrower weights or a faster GPU".to_owned(),
    };
    no_fit(
        format!("no deployment{place} meets {}{lines}", limits.join(" or ")),
        format!("use {}; or try {other}", flags.join(" ")),
    )
}

/// No replica starts, none has room, or there are too few GPUs for two pools.
fn no_replica(server: &dyn Server, service: &Service, space: &Space<'_>, options: &SizeOptions) -> Error {
    let given: Vec<String> =
        options.degrees().iter().filter_map(|(flag, degree)| Some(format!("--{flag} {}", (*degree)?))).collect();
    let given = given.join(" ");
    let gpus = options.demand().gpus();
    let fewest_gpus = |choices: Choices, most: Option<usize>| {
        let space = Space::new(server, service, choices, most);
        let answer = space.best(Demand::Rate(f64::MIN_POSITIVE), Limits::default())?;
        Some(answer.gpus()).filter(|&count| most.is_none_or(|most| count <= most))
    };
    let searched = Choices { disaggregated: options.choices().disaggregated, ..Choices::default() };
    let narrower = if space.smallest.is_some() && super::is_in_16_bits(&service.stored) {
        " GPUs, or try --weight-dtype fp8"
    } else {
        " GPUs"
    };
    let help = match (fewest_gpus(options.choices(), None), fewest_gpus(searched, gpus), fewest_gpus(searched, None)) {
        (Some(count), ..) => format!("raise the count in --cluster to {count}{narrower}"),
        (None, Some(_), _) => format!("drop {given}, so that the degrees are searched"),
        (None, None, Some(count)) => format!("drop {given}, and raise the count in --cluster to {count}"),
        _ if options.memory.is_some() => "raise --memory, or drop it".to_owned(),
        _ if !service.cluster.has_network() => "add a [network] to the cluster file, or use --weight-dtype".to_owned(),
        _ => {
            "use shorter requests, a --weight-dtype or --kv-dtype with fewer bits, or GPUs with more memory".to_owned()
        }
    };
    let cluster = &options.cluster;
    match (space.smallest, space.objection) {
        _ if space.has_room() => no_fit(format!("{cluster} are too few for a prefill pool beside a decode pool"), help),
        (Some((replica, memory)), _) => {
            let [need, budget, weights, reserve, cache] =
                [memory.least_budget(), memory.budget, memory.weights, memory.reserve, memory.sequence]
                    .map(format_bytes);
            let cause = format!(
                "no replica has room for one request in the {budget} of a GPU that {} takes\n  \
                 the smallest, {replica}, needs {need}: weights {weights}, reserve {reserve}, KV cache {cache}",
                server.name()
            );
            no_fit(cause, help)
        }
        (None, Some(rule)) => {
            let what = if given.is_empty() { "the model" } else { &given };
            Error::bad(format!("{} cannot run {what} on {cluster}: {rule}", server.name())).help(help)
        }
        (None, None) => Error::bad(format!("{given} needs more GPUs than {cluster}")).help(help),
    }
}

/// Even with no limits on latency, the rate needs more GPUs than there are. `best` has as many as it needs.
fn too_few_gpus(space: &Space<'_>, options: &SizeOptions, best: Answer) -> Error {
    let most = options.gpu_limit();
    let rate = options.rate.unwrap_or(best.rate);
    let mut cause = format!("{rate} requests a second need {} GPUs, and there are {most}", best.gpus());
    let mut help =
        if options.most_gpus.is_some() { "drop the count from --cluster" } else { "lower --rate" }.to_owned();
    if let Some(answer) = space.best(Demand::Gpus(most), options.limits()) {
        // It is rounded down to three digits.
        let scale = 10f64.powi(2 - answer.rate.log10().floor() as i32);
        let taken = (answer.rate * scale).floor() / scale;
        cause += &format!("\n  within the limits, those take at most {taken} a second");
        help += &format!(", or use --rate {taken}");
    }
    no_fit(cause, help)
}
