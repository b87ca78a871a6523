//! ListTransactions, for the transactional ids that this broker coordinates. v1 filters by duration, and v2 by a
//! regular expression.

use std::collections::BTreeSet;

use floodmark_config::Re2Pattern;
use floodmark_coordinator::{TransactionMetadata, TransactionalIdState};
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ErrorCode, error_code, text};
use kafka_protocol::messages::list_transactions_response::TransactionState;
use kafka_protocol::messages::{ListTransactionsRequest, ListTransactionsResponse};

use super::{Handler, RequestContext};

impl Handler for ListTransactionsRequest {
    async fn handle(self, context: &RequestContext<'_>) -> ListTransactionsResponse {
        let response = ListTransactionsResponse::default();
        let pattern = self.transactional_id_pattern.as_deref().filter(|pattern| !pattern.is_empty());
        let Ok(pattern) = pattern.map(Re2Pattern::new).transpose() else {
            return response.with_error_code(ErrorCode::InvalidRegularExpression.code());
        };
        let states = BTreeSet::from_iter(self.state_filters.iter().map(|state| state.as_str()));
        let producers = BTreeSet::from_iter(self.producer_id_filters.iter().map(|id| id.0));
        let now_ms = context.broker.host.wall_clock_ms();
        let list_if_wanted = |id: &str, metadata: &TransactionMetadata| {
            let is_wanted = (states.is_empty() || states.contains(metadata.state.name()))
                && (producers.is_empty() || producers.contains(&metadata.producer.id.0))
                && (self.duration_filter < 0 || now_ms.saturating_sub(metadata.started_ms) > self.duration_filter);
            is_wanted.then(|| {
                TransactionState::default()
                    .with_transactional_id(text(id))
                    .with_producer_id(metadata.producer.id.0.into())
                    .with_transaction_state(metadata.state.name().into())
            })
        };
        let listed = context.broker.transaction_coordinator.list(list_if_wanted).await;
        let code = error_code(&listed);
        let mut listed = listed.unwrap_or_default();
        // These filters run here, outside the shard's lock, because matching a pattern can be slow.
        listed.retain(|entry| {
            context.service.is_allowed(Operation::Describe, Resource::TransactionalId(&entry.transactional_id))
        });
        listed.retain(|entry| pattern.as_ref().is_none_or(|pattern| pattern.matches(&entry.transactional_id)));
        response
            .with_error_code(code)
            .with_unknown_state_filters(
                states.into_iter().filter(|state| !TransactionalIdState::is_known_name(state)).map(text).collect(),
            )
            .with_transaction_states(listed)
    }
}
