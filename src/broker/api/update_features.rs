//! UpdateFeatures. Floodmark's format level is the only feature that can change. Before v2 each feature has a result of
//! its own.

use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{UpdateFeaturesRequest, UpdateFeaturesResponse};

use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{AdminContext, AdminHandler};
use crate::service::duplicates::deduplicate;

impl AdminHandler for UpdateFeaturesRequest {
    async fn handle(self, context: &AdminContext<'_>) -> UpdateFeaturesResponse {
        let updates = Vec::from_iter(
            self.feature_updates.iter().map(|update| (update.feature.as_str(), update.max_version_level)),
        );
        let outcome =
            context.service.update_features(&updates, self.validate_only, admin_deadline(self.timeout_ms)).await;
        let (code, message) = code_and_message(outcome);
        let updated = deduplicate(self.feature_updates, |update| update.feature.clone())
            .into_iter()
            .filter(|_| code == 0 && context.header.version < 2);
        let results = updated
            .map(|update| UpdatableFeatureResult::default().with_feature(update.feature).with_error_message(None));
        UpdateFeaturesResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_results(results.collect())
    }
}
