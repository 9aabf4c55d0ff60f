//! Every metric, by name. Gauges are read from live objects. Counters and histograms are read from
//! the totals, which outlive both a tenant and a process.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Admin, Reply, json};
use crate::drain::{Cause, Phase};
use crate::proxy::{Proxy, ProxyStats};
use crate::routing::{ClusterState, LiveTable, LoginExpiries, RejectionKind, Table};
use crate::telemetry::exposition::{Exposition, Labels};
use crate::telemetry::figures::{Counts, FiguresReader, Subject, SubjectKind};
use crate::telemetry::logging::LogFigures;
use crate::telemetry::metrics::{Attempts, MetadataOutcome, Metrics, WatchId};
use crate::telemetry::stats::{Counter, HealthStats, Outcome, Stats};
use crate::usage::Totals;

pub(super) fn render(admin: &Admin) -> Reply {
    Reply::large("text/plain; version=0.0.4; charset=utf-8", |writer| write(admin, writer))
}

fn write(admin: &Admin, writer: &mut dyn Write) -> io::Result<()> {
    let table = admin.table.load();
    let proxy = admin.proxy.stats();
    let mut out = Exposition::new(writer);
    let totals = admin.usage.totals();
    // Adding up has freed megabytes, which would otherwise stay resident while the text is made.
    mimalloc::collect(true);
    let counts = totals.of_proxy();
    let counted = Metrics::with_workers(proxy.worker_connections.len());
    counts.add_to(&counted);
    tenants(&mut out, admin, &totals, &counted, &table, proxy.capacity);
    bandwidth(&mut out, admin, &totals);
    routes(&mut out, admin, &totals);
    backends(&mut out, admin, &totals, &table);
    table_contents(&mut out, admin, &counted, &counts, &table);
    clusters(&mut out, &counted, &table);
    sources(&mut out, &admin.metrics, &counted, &counts);
    lifecycle(&mut out, admin, &counted);
    resources(&mut out, &counted, &counts, &proxy, &table);
    out.finish()
}

fn tenants(
    out: &mut Exposition,
    admin: &Admin,
    totals: &Totals,
    counted: &Metrics,
    table: &Table,
    capacity: usize,
) {
    let tenants = admin.shared_state.tenants();
    let reader = FiguresReader::new();
    traffic(out, "", Some(&counted.unrouted), || {
        totals.of(SubjectKind::Tenant).map(|(subject, counts)| {
            let live = tenants.binary_search_by_key(&&subject.tenant, |tenant| &tenant.name);
            let live = live.ok().map(|index| &*tenants[index].stats);
            (vec![("tenant", &*subject.tenant)], with_gauges(reader.read(counts), live))
        })
    });

    let limits = tenants.iter().map(|tenant| {
        let limit = table.limits.tenant_connections(&tenant.name, capacity);
        (vec![("tenant", &*tenant.name)], limit as f64)
    });
    let help = "The most connections that a tenant may have open.";
    out.gauge("tenant_connections_limit", help, limits);
}

/// Only a tenant that has or had a limit has these series.
fn bandwidth(out: &mut Exposition, admin: &Admin, totals: &Totals) {
    let tenants = admin.shared_state.tenants();
    let limits = tenants.iter().filter_map(|tenant| {
        Some((vec![("tenant", &*tenant.name)], tenant.bandwidth.limit()?.get() as f64))
    });
    let help = "The most that a tenant may move in each direction.";
    out.gauge("tenant_bandwidth_limit_bytes_per_second", help, limits);

    let limited = tenants.iter().filter(|tenant| tenant.bandwidth.limit().is_some());
    let limited: BTreeSet<_> = limited.map(|tenant| &tenant.name).collect();
    let reader = FiguresReader::new();
    let throttled = totals.of(SubjectKind::Tenant).flat_map(|(Subject { tenant, .. }, counts)| {
        let Stats { throttled_to_backend, throttled_to_client, .. } = reader.read(counts);
        let both = [("to_backend", throttled_to_backend), ("to_client", throttled_to_client)];
        let is_limited = limited.contains(tenant);
        let shown = both.into_iter().filter(move |(_, nanos)| is_limited || nanos.get() > 0);
        shown.map(|(direction, nanos)| {
            (vec![("tenant", &**tenant), ("direction", direction)], nanos.get() as f64 / 1e9)
        })
    });
    let help = "Time in which a connection was waiting for its tenant's bandwidth.";
    out.fractional_counter("throttled_seconds_total", help, throttled);
}

fn routes(out: &mut Exposition, admin: &Admin, totals: &Totals) {
    // The totals may have routes from a predecessor that had `--route-metrics`.
    if !admin.shared_state.has_route_metrics() {
        return;
    }
    let live = admin.shared_state.route_stats().into_iter();
    let live: BTreeMap<_, _> = live
        .map(|((tenant, key), stats)| (Subject::new(SubjectKind::Route, &tenant, key), stats))
        .collect();
    let reader = FiguresReader::new();
    traffic(out, "route_", None, || {
        totals.of(SubjectKind::Route).map(|(subject, counts)| {
            let stats = with_gauges(reader.read(counts), live.get(subject).map(Arc::as_ref));
            (vec![("tenant", &*subject.tenant), ("route", &*subject.name)], stats)
        })
    });
}

/// `live` is absent for a tenant or a route that has gone.
fn with_gauges(stats: Stats, live: Option<&Stats>) -> Stats {
    stats.open.store(live.map_or(0, |live| live.open.load(Relaxed)), Relaxed);
    stats
}

/// The families that tenants and routes have alike. Their figures are made afresh for each family,
/// since those of 10,000 tenants would take 10 MB.
fn traffic<'a, I: Iterator<Item = (Labels<'a>, Stats)>>(
    out: &mut Exposition,
    prefix: &str,
    unrouted: Option<&Stats>,
    each: impl Fn() -> I,
) {
    let name = |name| format!("{prefix}{name}");

    let open = each().map(|(labels, stats)| (labels, stats.open.load(Relaxed) as f64));
    out.gauge(&name("connections_open"), "Connections that are dialling or relaying.", open);

    let opened = each().map(|(labels, stats)| (labels, stats.opened.get()));
    out.counter(&name("connections_opened_total"), "Connections that reached a backend.", opened);

    let routed = each().flat_map(|(labels, stats)| endings(&labels, &stats, false));
    let unrouted = unrouted.map(|stats| endings(&vec![("tenant", "")], stats, true));
    let ended = routed.chain(unrouted.into_iter().flatten());
    out.counter(&name("connections_ended_total"), "Connections that have ended, by how.", ended);

    let bytes = each().flat_map(|(labels, stats)| {
        [("to_backend", &stats.to_backend), ("to_client", &stats.to_client)]
            .map(|(direction, bytes)| (with(&labels, "direction", direction), bytes.get()))
    });
    out.counter(&name("bytes_total"), "Bytes relayed.", bytes);
    let crossing = each().flat_map(|(labels, stats)| {
        [("to_backend", &stats.cross_zone_to_backend), ("to_client", &stats.cross_zone_to_client)]
            .map(|(direction, bytes)| (with(&labels, "direction", direction), bytes.get()))
    });
    let help = "Bytes relayed to and from backends in another zone.";
    out.counter(&name("cross_zone_bytes_total"), help, crossing);

    let failures = each().map(|(labels, stats)| (labels, stats.dial_failures.get()));
    out.counter(
        &name("dial_failures_total"),
        "Dials that a backend refused or left unanswered.",
        failures,
    );
    out.histogram(
        &name("dial_duration_seconds"),
        "Time to reach a backend, retries included.",
        each().map(|(labels, stats)| (labels, stats.dials)),
    );
    out.histogram(
        &name("answer_seconds"),
        "Time from a client's bytes to its backend's next byte.",
        each().map(|(labels, stats)| (labels, stats.answers)),
    );
    let overdue = each().map(|(labels, stats)| (labels, stats.overdue_seconds.get()));
    let help = "Time that connections went on waiting for an answer, after the first second.";
    out.counter(&name("answer_overdue_seconds_total"), help, overdue);
    let retransmissions = each().flat_map(|(labels, stats)| {
        [
            ("client", &stats.retransmissions_to_client),
            ("backend", &stats.retransmissions_to_backend),
        ]
        .map(|(side, count)| (with(&labels, "side", side), count.get()))
    });
    let help = "TCP segments that had to be sent to this side again.";
    out.counter(&name("retransmissions_total"), help, retransmissions);
    health(out, prefix, || each().map(|(labels, stats)| (labels, stats.health)));
}

fn endings<'a>(labels: &Labels<'a>, stats: &Stats, is_unrouted: bool) -> Vec<(Labels<'a>, u64)> {
    let series = Outcome::ALL.iter().filter_map(|&outcome| {
        let count = stats.ended(outcome).get();
        // A series that is there from the start lets `increase` see its first event.
        (count > 0 || outcome.needs_no_route() == is_unrouted)
            .then(|| (with(labels, "outcome", outcome.label()), count))
    });
    series.collect()
}

/// The families that tenants, routes and backends have alike.
fn health<'a, I: Iterator<Item = (Labels<'a>, HealthStats)>>(
    out: &mut Exposition,
    prefix: &str,
    each: impl Fn() -> I,
) {
    let name = |name| format!("{prefix}{name}");

    let ejections = each().map(|(labels, stats)| (labels, stats.ejections.get()));
    out.counter(&name("ejections_total"), "Times that a backend began to fail.", ejections);
    let retries = each().map(|(labels, stats)| (labels, stats.retries.get()));
    let help = "Times that a backend failed a client, who was then tried again.";
    out.counter(&name("retries_total"), help, retries);
    let first_bytes = each().map(|(labels, stats)| (labels, stats.first_bytes));
    out.histogram(&name("first_byte_seconds"), "Time to a backend's first byte.", first_bytes);
}

fn backends(out: &mut Exposition, admin: &Admin, totals: &Totals, table: &Table) {
    let mut ejected = BTreeMap::<&str, BTreeSet<String>>::new();
    for route in table.routes() {
        let addresses = route.backends.ejected().map(|backend| backend.address.to_string());
        ejected.entry(&route.spec.tenant).or_default().extend(addresses);
    }
    let counts = ejected.iter().map(|(tenant, all)| (vec![("tenant", *tenant)], all.len() as f64));
    out.gauge("backends_ejected", "Failing backends that a route passes over.", counts);

    if !admin.shared_state.has_route_metrics() {
        return;
    }
    let each = || {
        totals.of(SubjectKind::Backend).map(|(subject, counts)| {
            (vec![("tenant", &*subject.tenant), ("backend", &*subject.name)], subject, counts)
        })
    };
    let reader = FiguresReader::new();
    health(out, "backend_", || each().map(|(labels, _, counts)| (labels, reader.read(counts))));
    let states = each().map(|(labels, Subject { tenant, name, .. }, _)| {
        (labels, ejected.get(&**tenant).is_some_and(|all| all.contains(&**name)).into())
    });
    out.gauge("backend_ejected", "Whether a route passes over this backend.", states);
}

fn table_contents(
    out: &mut Exposition,
    admin: &Admin,
    counted: &Metrics,
    counts: &Counts,
    table: &Table,
) {
    out.gauge("routes", "Routes in the table.", only(table.routes().count() as f64));
    let digest = table.built.map(|_| (vec![], table.digest.number() as f64));
    out.gauge("routes_digest", "The same on replicas that have the same routes.", digest);
    let age = table.built.map(|built| (vec![], built.elapsed().as_secs_f64()));
    out.gauge("table_age_seconds", "Time since the table was last swapped.", age);
    out.counter("table_swaps_total", "Tables published.", [(vec![], counts.get(LiveTable::SWAPS))]);
    let is_in_doubt = admin.table.is_in_doubt();
    out.gauge("table_in_doubt", "Whether removals wait for the watches.", only(is_in_doubt.into()));
    out.counter(
        "mass_removals_total",
        "Times that most routes were gone after an outage.",
        total(&counted.mass_removals),
    );

    let mut without_backend = BTreeMap::<&str, f64>::new();
    for route in table.routes() {
        *without_backend.entry(&route.spec.tenant).or_default() += f64::from(!route.has_backend());
    }
    let without_backend =
        without_backend.into_iter().map(|(tenant, count)| (vec![("tenant", tenant)], count));
    out.gauge("routes_without_backend", "Routes with nothing to dial.", without_backend);

    let contested = table.rejections().filter_map(|rejection| match &rejection.kind {
        RejectionKind::ContestedHostId { id, .. } => Some(id),
        _ => None,
    });
    let contested = contested.collect::<BTreeSet<_>>().len() as f64;
    out.gauge("contested_host_ids", "Bare host ids that are claimed twice.", only(contested));

    let mut rejections: Vec<_> =
        table.rejections().cloned().chain(json::unbound(admin, table)).collect();
    rejections.sort_by(|a, b| {
        (&a.tenant, a.kind.reason(), &a.source).cmp(&(&b.tenant, b.kind.reason(), &b.source))
    });
    rejections.dedup_by(|a, b| {
        (a.kind.reason(), &a.source, &a.tenant) == (b.kind.reason(), &b.source, &b.tenant)
    });
    let refused = rejections
        .chunk_by(|a, b| (a.kind.reason(), &a.tenant) == (b.kind.reason(), &b.tenant))
        .map(|alike| {
            (
                vec![("tenant", &*alike[0].tenant), ("reason", alike[0].kind.label())],
                alike.len() as f64,
            )
        });
    out.gauge("refused_objects", "Objects that are not served as written.", refused);
}

fn clusters(out: &mut Exposition, counted: &Metrics, table: &Table) {
    let domains: Vec<_> = table.clusters.keys().map(ToString::to_string).collect();
    let each = || {
        table.clusters.values().zip(&domains).map(|(cluster, domain)| {
            (vec![("tenant", &*cluster.route.tenant), ("domain", &**domain)], cluster)
        })
    };
    let stale = each().map(|(labels, it)| (labels, (it.state != ClusterState::Fresh).into()));
    out.gauge("cluster_stale", "Whether no node of a cluster answers.", stale);
    let nodes = each().flat_map(|(labels, cluster)| {
        [("up", true), ("down", false)].map(|(state, is_up)| {
            let count = cluster.nodes.iter().filter(|node| node.is_up == is_up).count();
            (with(&labels, "state", state), count as f64)
        })
    });
    out.gauge("cluster_nodes", "A cluster's nodes, by whether they answer.", nodes);

    let timestamp =
        |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let expiries = each().flat_map(|(labels, cluster)| {
        let LoginExpiries { client, ca } = cluster.login_expiries;
        [("client", client), ("ca", ca)].into_iter().filter_map(move |(which, expires)| {
            Some((with(&labels, "certificate", which), timestamp(expires?)))
        })
    });
    let help = "When a certificate of a cluster's login expires.";
    out.gauge("login_certificate_expiry_timestamp_seconds", help, expiries);
    let expiries =
        each().filter_map(|(labels, it)| Some((labels, timestamp(it.metadata.as_ref()?.expires))));
    let help = "When a cluster's /metadata certificate expires.";
    out.gauge("metadata_certificate_expiry_timestamp_seconds", help, expiries);
    let calls = MetadataOutcome::ALL
        .map(|outcome| (vec![("outcome", outcome.label())], counted.metadata_calls(outcome).get()));
    out.counter("metadata_requests_total", "Calls to /metadata, by how they ended.", calls);
}

fn sources(out: &mut Exposition, metrics: &Metrics, counted: &Metrics, counts: &Counts) {
    out.counter("config_reloads_total", "Reloads of the config file.", results(&counted.reloads));
    let is_good = !metrics.last_reload_failed.load(Relaxed);
    out.gauge(
        "config_last_reload_successful",
        "Whether the file is in force.",
        only(is_good.into()),
    );

    let watches = metrics.watches.lock().clone();
    let each = || {
        watches.iter().map(|(WatchId { kind, scope }, health)| {
            (vec![("kind", *kind), ("scope", &**scope)], health)
        })
    };
    let healthy = each().map(|(labels, health)| (labels, health.unhealthy_since.is_none().into()));
    out.gauge("watch_healthy", "Whether a Kubernetes watch is working.", healthy);
    let unhealthy = each().map(|(labels, health)| {
        (labels, health.unhealthy_since.map_or(0.0, |since| since.elapsed().as_secs_f64()))
    });
    out.gauge("watch_unhealthy_seconds", "For how long a watch has not worked.", unhealthy);
    out.counter(
        "watch_errors_total",
        "Failed lists and watches.",
        each()
            .zip(watches.keys())
            .map(|((labels, _), id)| (labels, counts.get(&id.errors_figure()))),
    );
}

fn lifecycle(out: &mut Exposition, admin: &Admin, counted: &Metrics) {
    let version = vec![("version", env!("CARGO_PKG_VERSION"))];
    out.gauge("build_info", "The running release.", [(version, 1.0)]);
    out.gauge("ready", "Whether /readyz passes.", only(admin.why_unready("").is_none().into()));

    let drains = admin.drains.progress();
    let of = |cause| drains.iter().filter(move |drain| drain.cause == cause);
    let states = Cause::ALL.into_iter().flat_map(|cause| {
        Phase::ALL.map(|phase| {
            let labels = vec![("cause", cause.label()), ("phase", phase.label())];
            (labels, of(cause).any(|drain| drain.phase == phase).into())
        })
    });
    out.gauge("drain_state", "Whether a drain with this cause is in this phase.", states);
    let remaining = Cause::ALL.map(|cause| {
        (
            vec![("cause", cause.label())],
            of(cause).map(|drain| drain.remaining).sum::<usize>() as f64,
        )
    });
    out.gauge(
        "drain_connections_remaining",
        "Connections that a drain has yet to close.",
        remaining,
    );

    let metrics = &admin.metrics;
    let is_held = metrics.is_node_drain_held.load(Relaxed);
    out.gauge(
        "node_drain_held",
        "Whether the Node is going, but still serves.",
        only(is_held.into()),
    );
    let is_missing = metrics.is_guard_missing.load(Relaxed);
    out.gauge("guard_missing", "Whether the Node lacks its guard pod.", only(is_missing.into()));
    out.counter("handovers_total", "Hand-overs, each counted once.", results(&counted.handovers));
    out.counter(
        "connections_adopted_total",
        "Connections taken from a predecessor.",
        total(&counted.adopted),
    );
}

fn resources(
    out: &mut Exposition,
    counted: &Metrics,
    counts: &Counts,
    proxy: &ProxyStats,
    table: &Table,
) {
    let limit = table.limits.total(proxy.capacity);
    out.gauge("connections_limit", "The most connections that may be open.", only(limit as f64));
    let pending = proxy.pending_hellos as f64;
    out.gauge("hellos_waiting", "Clients yet to finish their hello.", only(pending));

    let numbers: Vec<_> = (0..proxy.worker_connections.len()).map(|n| n.to_string()).collect();
    let loads = numbers.iter().zip(&proxy.worker_connections);
    let loads = loads.map(|(worker, load)| (vec![("worker", &**worker)], *load as f64));
    out.gauge("worker_connections", "Connections on each relay thread.", loads);
    let lateness = counted.worker_lateness.lock().clone();
    let lateness =
        numbers.iter().zip(&lateness).map(|(it, times)| (vec![("worker", &**it)], &**times));
    out.histogram("worker_lateness_seconds", "How late a relay thread ran its timer.", lateness);

    let help = "Pauses in accepting, mostly for want of descriptors.";
    out.counter("accept_errors_total", help, total(&counted.accept_errors));
    let help = "Transfers copied for want of a pipe.";
    out.counter("pipe_shortages_total", help, [(vec![], counts.get(Proxy::PIPE_SHORTAGES))]);
    let help = "Connections that drains closed, at a quiet moment or because time ran out.";
    let closes = [("quiet", Proxy::QUIET_CLOSES), ("forced", Proxy::FORCED_CLOSES)];
    let closes = closes.map(|(moment, name)| (vec![("moment", moment)], counts.get(name)));
    out.counter("drain_closes_total", help, closes);
    let help = "Admin callers shed to make room for newer ones.";
    out.counter("admin_shed_total", help, total(&counted.admin_shed));
    let help = "Log lines that the reader was too slow for.";
    out.counter("log_lines_dropped_total", help, [(vec![], counts.get(LogFigures::DROPPED_LINES))]);
}

fn with<'a>(labels: &Labels<'a>, name: &'static str, value: &'a str) -> Labels<'a> {
    labels.iter().copied().chain([(name, value)]).collect()
}

fn only(value: f64) -> [(Labels<'static>, f64); 1] {
    [(vec![], value)]
}

fn total(counter: &Counter) -> [(Labels<'static>, u64); 1] {
    [(vec![], counter.get())]
}

fn results(attempts: &Attempts) -> [(Labels<'static>, u64); 2] {
    [("success", &attempts.succeeded), ("failure", &attempts.failed)]
        .map(|(result, counter)| (vec![("result", result)], counter.get()))
}
