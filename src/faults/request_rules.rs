//! Decides which of the clients' requests get a fault.

use std::cell::LazyCell;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::time::Duration;

use floodmark_broker::fault_hooks::{RequestFault, has_error_only_in_topics};
use floodmark_host::{Host, watch};
use floodmark_wire::RequestHead;
use parking_lot::{Mutex, RwLock};
use tokio::time::sleep;

use crate::protocol::RequestRule;

/// The rules that are in effect on a node, oldest first. A request gets the fault of the first rule that chooses it.
pub struct RequestRules {
    host: Host,
    rules: RwLock<Vec<OpenRule>>,
    has_rules: watch::Sender<bool>,
}

struct OpenRule {
    rule: RequestRule,
    /// `None` once the rule has had all its hits.
    hit_file: Mutex<Option<File>>,
}

impl RequestRules {
    pub fn new(host: Host) -> Self {
        Self { host, rules: RwLock::default(), has_rules: watch::Sender::new(false) }
    }

    pub fn set(&self, rules: Vec<RequestRule>) -> io::Result<()> {
        let open = |rule: RequestRule| {
            let hit_file = File::options().append(true).open(&rule.hit_file)?;
            Ok(OpenRule { rule, hit_file: Mutex::new(Some(hit_file)) })
        };
        let rules: Vec<_> = rules.into_iter().map(open).collect::<io::Result<_>>()?;
        self.has_rules.send_if_different(!rules.is_empty());
        *self.rules.write() = rules;
        Ok(())
    }

    /// Waits for `delay`, or until all the rules have been healed.
    pub async fn delay_request(&self, delay: Duration) {
        let mut has_rules = self.has_rules.subscribe();
        tokio::select! {
            () = sleep(delay) => {}
            () = has_rules.wait_until(|&has_rules| !has_rules) => {}
        }
    }

    pub fn choose_fault(&self, header: &RequestHead, topics: &dyn Fn() -> Vec<String>) -> Option<RequestFault> {
        let topics = LazyCell::new(topics);
        let is_chosen = |open: &&OpenRule| {
            let draw = || self.host.random() as f64 / u64::MAX as f64;
            matches(&open.rule, header, &topics) && draw() <= open.rule.probability && open.count_hit()
        };
        self.rules.read().iter().find(is_chosen).map(|open| open.rule.fault.clone())
    }
}

fn matches(
    rule: &RequestRule,
    header: &RequestHead,
    topics: &LazyCell<Vec<String>, impl FnOnce() -> Vec<String>>,
) -> bool {
    let needs_some_topic = matches!(rule.fault, RequestFault::Error(_)) && has_error_only_in_topics(header.api_key);
    (rule.api_keys.is_empty() || rule.api_keys.contains(&header.api_key))
        && rule.client_id.as_ref().is_none_or(|client_id| client_id == header.client_id.as_str())
        && rule.topic.as_ref().is_none_or(|topic| topics.contains(topic))
        && !(needs_some_topic && topics.is_empty())
}

impl OpenRule {
    /// Returns whether the hit is within the rule's limit.
    fn count_hit(&self) -> bool {
        let mut hit_file = self.hit_file.lock();
        let Some(file) = hit_file.as_mut() else { return false };
        let is_within_limit = match file.write_all(b".").and_then(|()| file.stream_position()) {
            Ok(hits) => self.rule.max_hits.is_none_or(|max_hits| hits <= max_hits),
            Err(error) => {
                tracing::error!("a request fault ends, since {:?} cannot count it: {error}", self.rule.hit_file);
                false
            }
        };
        if !is_within_limit {
            *hit_file = None;
        }
        is_within_limit
    }
}
