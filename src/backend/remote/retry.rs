//! When a request is tried again, and after what pause. The web and the buckets both go by this.

use std::time::{Duration, Instant, SystemTime};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use reqwest::header::{HeaderMap, RETRY_AFTER};

use crate::base::error::print_unheard;
use crate::base::sync::PerProcess;

/// How long a server that has served us may be out.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);
/// How long a server is tried that has never answered. Its address is most likely mistaken.
pub(super) const IMPATIENCE: Duration = Duration::from_secs(3);
/// How long a request may wait in all where the server asks it to. The Hub's window is five minutes.
const LONGEST_HOLD: Duration = Duration::from_secs(20 * 60);
/// A shorter wait is not worth a message.
const NOTICEABLE: Duration = Duration::from_secs(2);

/// Whether the same request may succeed later. 501 says that the server lacks something for good.
pub(super) fn may_pass(status: u16) -> bool {
    matches!(status, 408 | 429 | 500 | 502..)
}

/// How long an answer asks us to wait, by `Retry-After` or by the `t` of `RateLimit`.
pub(super) fn asked_wait(status: u16, headers: &HeaderMap) -> Option<Duration> {
    let retry_after = || {
        let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
        if let Ok(seconds) = text.parse() {
            return Some(Duration::from_secs(seconds));
        }
        let date = chrono::DateTime::parse_from_rfc2822(text).ok()?;
        Some(time_until(date.timestamp()))
    };
    // Every answer of the Hub has this header, so it means a wait only with a 429.
    let window_reset = || {
        let text = headers.get("ratelimit").filter(|_| status == 429)?.to_str().ok()?;
        let seconds = text.split([';', ',']).find_map(|item| item.trim().strip_prefix("t="))?;
        seconds.parse().ok().map(Duration::from_secs)
    };
    retry_after().or_else(window_reset).filter(|wait| !wait.is_zero())
}

/// Zero for a time that has passed.
pub(super) fn time_until(unix_seconds: i64) -> Duration {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Duration::from_secs(unix_seconds.try_into().unwrap_or(0)).saturating_sub(now)
}

/// The failures of one request.
pub(super) struct Tries {
    pauses: ExponentialBackoff,
    failures: usize,
    outage_began: Option<Instant>,
    /// The time spent in waits that the server asked for.
    held: Duration,
}

impl Tries {
    pub fn new() -> Self {
        // With jitter, so that the ranks of a job do not all come back at once.
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(25))
            .with_max_delay(Duration::from_secs(4))
            .with_jitter()
            .without_max_times();
        Self { pauses: pauses.build(), failures: 0, outage_began: None, held: Duration::ZERO }
    }

    pub fn failures(&self) -> usize {
        self.failures
    }

    /// Records a failure that may pass. Returns the pause before the next try, or `None` once the
    /// outage has lasted for `patience`. A wait that `server` has asked for is no outage.
    pub fn pause(
        &mut self,
        asked: Option<Duration>,
        patience: Duration,
        server: &str,
    ) -> Option<Duration> {
        self.failures += 1;
        let Some(asked) = asked else {
            let outage = self.outage_began.get_or_insert_with(Instant::now).elapsed();
            return self.pauses.next().filter(|_| outage < patience);
        };
        self.outage_began = None;
        self.held = self.held.saturating_add(asked);
        if self.held > LONGEST_HOLD {
            return None;
        }
        announce(asked, server);
        Some(asked)
    }
}

/// Says why nothing is happening. Many threads meet one rate limit, and only the first speaks.
fn announce(wait: Duration, server: &str) {
    static ANNOUNCED_UNTIL: PerProcess<Option<Instant>> = PerProcess::new();
    let mut until = ANNOUNCED_UNTIL.lock();
    if wait >= NOTICEABLE && until.is_none_or(|until| until <= Instant::now()) {
        *until = Some(Instant::now() + wait);
        let seconds = wait.as_secs();
        print_unheard(format_args!(
            "{server} limits the rate of requests; waiting {seconds} seconds"
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_read_from_either_header() {
        let asked = |status, name: &'static str, value: &'static str| {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            asked_wait(status, &headers).map(|wait| wait.as_secs())
        };
        assert_eq!(asked(503, "retry-after", "7"), Some(7));
        assert_eq!(asked(429, "ratelimit", "\"resolvers\";r=0;t=55"), Some(55));
        assert_eq!(asked(503, "ratelimit", "\"resolvers\";r=9;t=55"), None);
        assert_eq!(asked(429, "retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), None);
        assert!(asked(429, "retry-after", "Fri, 01 Jan 2100 00:00:00 GMT") > Some(1 << 28));
        assert_eq!(asked(429, "retry-after", "soon"), None);
    }

    #[test]
    fn no_server_holds_a_request_for_ever() {
        assert_eq!(Tries::new().pause(Some(Duration::MAX), PATIENCE, ""), None);
        let mut tries = Tries::new();
        let second = Duration::from_secs(1);
        let waits = std::iter::from_fn(|| tries.pause(Some(second), Duration::ZERO, ""));
        assert_eq!(waits.sum::<Duration>(), LONGEST_HOLD);
    }
}
