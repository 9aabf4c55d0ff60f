//! Keeps a copy of one kind of object current, by list and watch, and says when it is not.
//!
//! A quiet watch looks the same as a slow or a dead one. So we ask the server to end each watch
//! after a set time. If the end arrives with no backlog left, our copy was current at that time.
//! If we can't show that within `--api-timeout` of the last such time, the watch is unhealthy.
//!
//! kube's `watcher` is not used: its list has no deadline, its back-off stays at the first step
//! while lists fail, it retries an HTTP 410 for ever, and it can't tell a quiet watch from a dead one.

mod arrivals;
pub(super) mod backoff;
mod list;
mod mirror;
mod query;
mod recheck;

use std::convert::Infallible;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{sleep, timeout, timeout_at};

use super::api::{Api, ApiError, Resource};
use crate::telemetry::metrics::{WatchHealth, WatchId};
use arrivals::Arrivals;
use backoff::Backoff;
use list::Lister;
pub(crate) use mirror::{Mirror, Objects, mirror};
use query::Version;
pub(crate) use query::{Key, Query};
pub(super) use recheck::Rechecks;

/// The shortest watch that the API can be asked for.
const MIN_LIFETIME: Duration = Duration::from_secs(1);

/// However short `--api-timeout` is, a watch has this long to open and for its end to arrive.
const MIN_SLACK: Duration = Duration::from_secs(1);

/// How often a missing CRD is looked for, in each `--api-timeout`.
const CHECKS_WHILE_ABSENT: u32 = 6;

pub(crate) enum Change<T> {
    /// Everything that exists; what is not here has been deleted.
    Listed(Vec<(Key, T)>),
    /// `None` if the object was deleted, or no longer concerns us.
    Updated(Key, Option<T>),
    Health(Health),
}

#[derive(Clone, Copy)]
pub(crate) enum Health {
    /// Every change made before this time has been applied.
    Current {
        as_of: Instant,
    },
    /// The server has accepted a watch that we asked for at this time.
    Allowed {
        asked: Instant,
    },
    /// At this time the server did not have the kind's CRD, so there is no such object.
    Absent {
        as_of: Instant,
    },
    Failing,
    /// Failing, and for this long every failure has been a 403.
    Denied {
        duration: Duration,
    },
}

pub(crate) async fn list_and_watch<T>(
    api: Api,
    query: Query,
    decode: impl FnMut(&Key, &str) -> Option<T>,
    apply: impl FnMut(Change<T>),
) {
    let mut watch = Watch::new(api, query, decode, apply);
    loop {
        let Err(failure) = watch.follow().await;
        if failure.error.code() == Some(404) && watch.query.resource.is_custom() {
            watch.await_definition().await;
        } else {
            watch.handle_failure(failure).await;
        }
    }
}

struct Watch<T, D, A> {
    api: Api,
    query: Query,
    id: WatchId,
    decode: D,
    apply: A,
    lister: Lister<T>,
    /// Where to resume; `None` calls for a list.
    version: Option<Version>,
    /// When our copy was last listed, or known to be current.
    refreshed: Instant,
    /// `None` at the start, and while the watch is healthy.
    outage: Option<Outage>,
    /// Our copy is empty because the CRD is missing.
    is_absent: bool,
}

/// The failures since a watch was last healthy.
struct Outage {
    backoff: Backoff,
    has_listed: bool,
    denied_since: Option<Instant>,
    /// Every failure has been a 403, which casts no doubt outside the watch's namespace.
    is_only_denied: bool,
}

struct Failure {
    /// As RBAC names it.
    verb: &'static str,
    error: ApiError,
}

impl Failure {
    fn of(verb: &'static str) -> impl Fn(ApiError) -> Self {
        move |error| Self { verb, error }
    }
}

/// The version that the server had reached at some time.
struct Checkpoint {
    version: Version,
    at: Instant,
}

impl<T, D: FnMut(&Key, &str) -> Option<T>, A: FnMut(Change<T>)> Watch<T, D, A> {
    fn new(api: Api, query: Query, decode: D, apply: A) -> Self {
        let now = Instant::now();
        let scope = query.namespace.clone().unwrap_or_default();
        let id = WatchId { kind: query.resource.plural, scope };
        let health = WatchHealth { unhealthy_since: Some(now), errors: 0 };
        api.metrics.watches.lock().insert(id.clone(), health);
        let lister = Lister::default();
        Self {
            api,
            query,
            id,
            decode,
            apply,
            lister,
            version: None,
            refreshed: now,
            outage: None,
            is_absent: false,
        }
    }

    /// Catches up with the server, and then makes one watch after another until one fails.
    async fn follow(&mut self) -> Result<Infallible, Failure> {
        let mut rechecks = self.api.rechecks.subscribe(self.query.namespace.clone());
        let mut as_of = self.catch_up().await?;
        loop {
            self.mark_current(as_of);
            let deadline = as_of + self.api.timeout;
            let time_left = deadline.saturating_duration_since(Instant::now());
            // The rest of the time is for delays. The jitter spreads the replicas' requests.
            let seconds = time_left.mul_f64(0.6 + 0.2 * fastrand::f64()).as_secs();
            let lifetime = Duration::from_secs(seconds).max(MIN_LIFETIME);
            let arrivals = tokio::select! {
                arrivals = self.watch(lifetime, deadline) => arrivals?,
                // A watch whose end is already due gets no second chance.
                Ok(()) = timeout(lifetime, rechecks.next()), if lifetime > MIN_LIFETIME => {
                    self.watch(MIN_LIFETIME, deadline).await?
                }
            };
            as_of = match arrivals.current_as_of() {
                Some(as_of) => as_of,
                None => {
                    let deadline = deadline.max(arrivals.end() + MIN_LIFETIME + MIN_SLACK);
                    self.reach_checkpoint(deadline).await?
                }
            };
        }
    }

    /// Tells a busy watch from one that is behind: only the first soon reaches the version that the
    /// server has now. Returns a time at which our copy was current.
    async fn reach_checkpoint(&mut self, deadline: Instant) -> Result<Instant, Failure> {
        let reach = async {
            let server = list::checkpoint(&self.api, &self.query).await;
            let server = server.map_err(Failure::of("list"))?;
            while self.version.as_ref() < Some(&server.version) {
                // The server's version counts writes of every kind, so a quiet watch never reaches it.
                let arrivals = self.watch(MIN_LIFETIME, deadline).await?;
                if let Some(as_of) = arrivals.current_as_of() {
                    return Ok(as_of);
                }
            }
            Ok(server.at)
        };
        let overdue = Failure { verb: "watch", error: ApiError::Overdue };
        timeout_at(deadline.into(), reach).await.unwrap_or(Err(overdue))
    }

    /// Makes short watches until one shows that no backlog is left. Returns a recent time at which
    /// our copy was current.
    async fn catch_up(&mut self) -> Result<Instant, Failure> {
        let max_age = MIN_LIFETIME + self.api.timeout / 2;
        loop {
            let server = self.check_or_list().await.map_err(Failure::of("list"))?;
            let arrivals = self.watch(MIN_LIFETIME, Instant::now() + max_age).await?;
            if let Some(as_of) = arrivals.current_as_of() {
                return Ok(as_of);
            }
            // The watch may have ended in the middle of a backlog, so only the version can tell.
            if self.version >= Some(server.version) && server.at.elapsed() < max_age {
                return Ok(server.at);
            }
        }
    }

    /// A brief fault costs a list of one item. After a long one we list everything, which gets past
    /// any backlog, and keeps our copy fresh even if only lists work.
    async fn check_or_list(&mut self) -> Result<Checkpoint, ApiError> {
        if let Some(ours) = &self.version
            && self.refreshed.elapsed() < self.api.timeout
        {
            // A server accepts a watch from a version that it has not reached, and sends nothing.
            let server = list::checkpoint(&self.api, &self.query).await?;
            if *ours <= server.version {
                return Ok(server);
            }
            tracing::warn!(
                kind = self.id.kind,
                ours = ours.as_str(),
                server = server.version.as_str(),
                "the API server's resource version has gone back, as after a restore; listing again"
            );
            self.version = None;
        }

        let (objects, server) = self.lister.list(&self.api, &self.query, &mut self.decode).await?;
        (self.apply)(Change::Listed(objects));
        self.is_absent = false;
        self.version = Some(server.version.clone());
        self.refreshed = Instant::now();
        if let Some(outage) = &mut self.outage {
            outage.has_listed = true;
        }
        Ok(server)
    }

    /// Asks for a watch of this lifetime, and fails unless its end arrives by the deadline.
    async fn watch(&mut self, lifetime: Duration, deadline: Instant) -> Result<Arrivals, Failure> {
        let opened = Instant::now();
        let deadline = deadline.max(opened + lifetime + MIN_SLACK);
        let read = timeout_at(deadline.into(), self.read_events(opened, lifetime)).await;
        let arrivals = read.unwrap_or(Err(ApiError::Overdue)).map_err(Failure::of("watch"))?;

        // A server also ends a watch when it shuts down, or when we read too slowly. The margin is
        // for a clock that runs faster than ours.
        if opened.elapsed() < lifetime.mul_f64(0.99) {
            return Err(Failure { verb: "watch", error: ApiError::EndedEarly });
        }
        Ok(arrivals)
    }

    /// Applies events until the server ends the watch.
    async fn read_events(
        &mut self,
        opened: Instant,
        lifetime: Duration,
    ) -> Result<Arrivals, ApiError> {
        let path = self.query.path(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", self.version.as_ref().map_or("", Version::as_str)),
            ("timeoutSeconds", &lifetime.as_secs().to_string()),
        ]);
        let mut lines = self.api.stream(&path).await?;
        (self.apply)(Change::Health(Health::Allowed { asked: opened }));
        let mut arrivals = Arrivals::new(opened, lifetime);
        while let Some(line) = lines.next().await? {
            if line.trim_ascii().is_empty() {
                continue;
            }
            let event: Event<'_> = serde_json::from_slice(&line)?;
            if event.kind == "BOOKMARK" {
                arrivals.record_bookmark(Instant::now());
            } else {
                arrivals.record_change(Instant::now());
            }
            self.handle_event(event)?;
        }
        Ok(arrivals)
    }

    fn handle_event(&mut self, Event { kind, object }: Event<'_>) -> Result<(), ApiError> {
        if kind == "ERROR" {
            return Err(ApiError::Refused(serde_json::from_str(object.get())?));
        }
        let Some(key) = Key::of(object) else {
            return Ok(());
        };
        if key.resource_version.is_some() {
            self.version.clone_from(&key.resource_version);
        }
        match kind {
            "ADDED" | "MODIFIED" => {
                let object = (self.decode)(&key, object.get());
                (self.apply)(Change::Updated(key, object));
            }
            "DELETED" => (self.apply)(Change::Updated(key, None)),
            _ => {}
        }
        Ok(())
    }

    fn mark_current(&mut self, as_of: Instant) {
        self.refreshed = self.refreshed.max(as_of);
        self.update_metrics(|health| health.unhealthy_since = None);
        (self.apply)(Change::Health(Health::Current { as_of }));
        let ended_outage = self.outage.take();
        if let Some(outage) = ended_outage {
            tracing::info!(kind = self.id.kind, "the watch has recovered");
            self.api.recoveries.send_replace(());
            let namespace = self.query.namespace.clone();
            self.api.rechecks.request(namespace.filter(|_| outage.is_only_denied));
        }
    }

    /// A kind whose CRD is not installed has no objects, and that is no fault.
    async fn await_definition(&mut self) {
        let mut rechecks = self.api.rechecks.subscribe(self.query.namespace.clone());
        if !std::mem::replace(&mut self.is_absent, true) {
            (self.apply)(Change::Listed(Vec::new()));
        }
        self.version = None;
        self.outage = None;
        self.update_metrics(|health| health.unhealthy_since = None);
        (self.apply)(Change::Health(Health::Absent { as_of: Instant::now() }));
        let pause = (self.api.timeout / CHECKS_WHILE_ABSENT).mul_f64(0.75 + fastrand::f64() / 2.0);
        let _ = timeout(pause, rechecks.next()).await;
    }

    /// Reports the failure, and waits until it is time to try again.
    async fn handle_failure(&mut self, Failure { verb, error }: Failure) {
        self.update_metrics(|health| {
            health.unhealthy_since.get_or_insert_with(Instant::now);
            health.errors += 1;
        });
        let outage = self.outage.get_or_insert_with(|| Outage {
            backoff: Backoff::new(self.api.recoveries.subscribe()),
            has_listed: false,
            denied_since: None,
            is_only_denied: true,
        });

        let is_denied = error.code() == Some(403);
        outage.is_only_denied &= is_denied;
        outage.denied_since = is_denied.then(|| outage.denied_since.unwrap_or_else(Instant::now));
        let denial = outage.denied_since.map(|since| Health::Denied { duration: since.elapsed() });
        (self.apply)(Change::Health(denial.unwrap_or(Health::Failing)));

        if verb == "watch" && error.is_unusable_version() {
            self.version = None;
            // The server is answering, and a list will put this right, unless one has just failed to.
            if !outage.has_listed {
                outage.backoff.reset();
            }
        }

        let retry_after = error.retry_after().min(Backoff::MAX);
        let wait = outage.backoff.next().max(retry_after);
        let Resource { group, plural } = self.query.resource;
        let missing_permission = is_denied.then(|| {
            let scope = self.query.namespace.as_deref().unwrap_or("every namespace");
            format!("{verb} {plural} (API group {group:?}) in {scope}")
        });
        tracing::warn!(kind = plural, missing_permission, ?wait, "can't {verb}: {error}");
        sleep(retry_after).await;
        outage.backoff.wait(wait - retry_after).await;
    }

    fn update_metrics(&self, update: impl FnOnce(&mut WatchHealth)) {
        if let Some(health) = self.api.metrics.watches.lock().get_mut(&self.id) {
            update(health);
        }
    }
}

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}
