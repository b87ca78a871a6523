//! Turns a user's [`RequestFaults`] into the rule that the nodes apply, or says why it could never apply.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use floodmark_broker::fault_hooks::{APIS_WITH_ERRORS, APIS_WITH_TOPICS, InjectedError, RequestFault};
use floodmark_broker::served_versions;
use floodmark_faults::protocol::RequestRule;
use floodmark_wire::ErrorCode;
use kafka_protocol::messages::ApiKey;

use super::fault::RequestFaults;

/// Kafka's error codes are well below this.
const MAX_ERROR_CODE: i16 = 1000;

impl RequestFaults {
    pub(super) fn to_rule(&self, hit_file: PathBuf) -> Result<RequestRule> {
        let api = self.api.as_deref().map(parse_api).transpose()?;
        let probability = self.probability.unwrap_or(1.0);
        ensure!(
            probability > 0.0 && probability <= 1.0,
            "the probability must be above 0 and at most 1, not {probability}"
        );
        ensure!(self.count != Some(0), "the count must be at least 1");
        if let Some(api) = api.filter(|_| self.topic.is_some()) {
            let apis = list(APIS_WITH_TOPICS);
            ensure!(APIS_WITH_TOPICS.contains(&api), "{api:?} requests cannot be chosen by topic; these can: {apis}");
        }
        let fault = match (&self.error, self.delay_ms, self.close, self.drop_reply) {
            (Some(error), None, false, false) => {
                let apis = list(APIS_WITH_ERRORS);
                ensure!(
                    api.is_some_and(|api| APIS_WITH_ERRORS.contains(&api)),
                    "an error needs one of these APIs: {apis}"
                );
                RequestFault::Error(InjectedError { code: parse_error(error)?.code(), topic: self.topic.clone() })
            }
            (None, Some(ms), false, false) => RequestFault::Delay(Duration::from_millis(ms.into())),
            (None, None, true, false) => RequestFault::CloseConnection,
            (None, None, false, true) => RequestFault::DropResponse,
            _ => bail!("choose exactly one fault for the requests: an error, a delay, a close or a dropped reply"),
        };
        Ok(RequestRule {
            fault,
            api_keys: api.into_iter().map(|api| api as i16).collect(),
            topic: self.topic.clone(),
            client_id: self.client_id.clone(),
            probability,
            max_hits: self.count,
            hit_file,
        })
    }

    /// For example, "answer Produce requests with NOT_ENOUGH_REPLICAS, 3 times".
    pub(super) fn describe(&self) -> String {
        let mut requests = self.api.as_ref().map_or("requests".to_owned(), |api| format!("{api} requests"));
        requests.extend(self.topic.as_ref().map(|topic| format!(" about {topic:?}")));
        requests.extend(self.client_id.as_ref().map(|client_id| format!(" from {client_id:?}")));
        let mut text = match (&self.error, self.delay_ms) {
            (Some(error), _) => format!("answer {requests} with {error}"),
            (_, Some(ms)) => format!("delay {requests} by {ms} ms"),
            _ if self.close => format!("close the connections of {requests}"),
            _ => format!("drop the replies to {requests}"),
        };
        text.extend(self.probability.map(|probability| format!(", with probability {probability}")));
        text.extend(self.count.map(|count| if count == 1 { ", once".to_owned() } else { format!(", {count} times") }));
        text
    }
}

/// Whether `text` is `name`, apart from case and separators. So `NOT_COORDINATOR` is `NotCoordinator`.
fn is_named(text: &str, name: impl std::fmt::Debug) -> bool {
    text.replace(['_', '-'], "").eq_ignore_ascii_case(&format!("{name:?}"))
}

fn parse_api(text: &str) -> Result<ApiKey> {
    // A login comes before any fault applies.
    let is_login = |api: &ApiKey| matches!(api, ApiKey::SaslHandshake | ApiKey::SaslAuthenticate);
    let mut served = served_versions().filter_map(|(key, _)| ApiKey::try_from(key).ok()).filter(|api| !is_login(api));
    let api = served.find(|api| is_named(text, api));
    api.with_context(|| {
        format!("{text:?} is not an API whose requests can get a fault, such as Produce or OffsetCommit")
    })
}

fn parse_error(text: &str) -> Result<ErrorCode> {
    let mut known = (-1..MAX_ERROR_CODE).filter_map(ErrorCode::try_from_code);
    let error = known.find(|error| {
        !matches!(error, ErrorCode::Unknown(_)) && (is_named(text, error) || text.parse() == Ok(error.code()))
    });
    error.with_context(|| format!("{text:?} is not a Kafka error, such as NOT_LEADER_OR_FOLLOWER or 6"))
}

fn list(apis: &[ApiKey]) -> String {
    Vec::from_iter(apis.iter().map(|api| format!("{api:?}"))).join(", ")
}
