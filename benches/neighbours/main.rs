//! A quiet tenant's round trips beside each kind of noisy one. See docs/performance.md.

#[path = "../../tests/support/mod.rs"]
mod support;

mod noise;
mod proxies;

use clap::Parser;
use noise::{Noise, NoisyTenant};
use proxies::Proxy;
use support::measure::Cores;
use support::private_loopback;
use support::quiet::QuietTenant;
use support::rounds::{Options, Ratio, Samples};

/// One proxy's figures in microseconds, with a sample for each round.
#[derive(Default)]
struct Figures {
    p99: Samples,
    slowest: Samples,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    let cores = Cores::claim();
    println!("| The noisy tenant | messina | haproxy | direct | messina ÷ haproxy, p99 | Rounds |");
    println!("|{}", " --- |".repeat(6));
    for noise in Noise::ALL.into_iter().filter(|noise| options.includes(noise.title())) {
        let mut figures = Proxy::ALL.map(|_| Figures::default());
        let mut order: Vec<_> = Proxy::ALL.into_iter().filter(|it| it.can_have(noise)).collect();
        for round in 1..=options.max_rounds() {
            fastrand::shuffle(&mut order);
            for &proxy in &order {
                let round_trips = measure_once(proxy, noise, &options, &cores).await;
                figures[proxy as usize].p99.0.push(round_trips.quantile(0.99));
                figures[proxy as usize].slowest.0.push(round_trips.quantile(1.0));
            }
            if options.may_end_after(round) && ratio(&figures).is_none_or(|it| it.is_narrow()) {
                break;
            }
        }
        let ratio = ratio(&figures).map(|ratio| ratio.to_string()).unwrap_or_default();
        let rounds = figures[Proxy::Messina as usize].p99.0.len();
        let cells = figures.each_ref().map(Figures::cell).join(" | ");
        println!("| {} | {cells} | {ratio} | {rounds} |", noise.title());
    }
}

fn ratio([messina, haproxy, _]: &[Figures; 3]) -> Option<Ratio> {
    (!haproxy.p99.0.is_empty()).then(|| messina.p99.over(&haproxy.p99))
}

async fn measure_once(proxy: Proxy, noise: Noise, options: &Options, cores: &Cores) -> Samples {
    let quiet = QuietTenant::start(private_loopback());
    let mut noisy = NoisyTenant::new(noise, options);
    let running = proxy.start(&quiet, &noisy, cores).await;
    let client = quiet.connect(running.quiet_address).await;
    let _awake = cores.keep_awake();
    noisy.begin(running.sandbox.listen, running.api.clone());
    // The first moments count, since no backend is known to be failing yet.
    client.round_trips_during(tokio::time::sleep(3 * options.span())).await
}

impl Figures {
    fn cell(&self) -> String {
        if self.p99.0.is_empty() {
            return String::new();
        }
        format!("{:.2} ({:.1})", self.p99.median() / 1e3, self.slowest.median() / 1e3)
    }
}
