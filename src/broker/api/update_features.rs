//! UpdateFeatures. Only the format level can change. Before v2 each feature has a result of its own.

use floodmark_metadata::decide::RaiseFormat;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, FormatLevel};
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{UpdateFeaturesRequest, UpdateFeaturesResponse};

use super::api_versions::FIXED_FEATURES;
use super::shared::{admin_deadline, code_and_message, deduplicate};
use super::{Handler, RequestContext};

impl Handler for UpdateFeaturesRequest {
    async fn handle(self, call: &RequestContext<'_>) -> UpdateFeaturesResponse {
        let (code, message) = code_and_message(update_features(call, &self).await);
        let done = deduplicate(self.feature_updates, |update| update.feature.clone())
            .into_iter()
            .filter(|_| code == 0 && call.header.version < 2);
        let results =
            done.map(|update| UpdatableFeatureResult::default().with_feature(update.feature).with_error_message(None));
        UpdateFeaturesResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_results(results.collect())
    }
}

async fn update_features(call: &RequestContext<'_>, request: &UpdateFeaturesRequest) -> Result<(), ApiError> {
    call.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
    let mut format = None;
    for update in &request.feature_updates {
        let (name, level) = (update.feature.as_str(), update.max_version_level);
        let problem = match FIXED_FEATURES.iter().find(|(known, _)| *known == name) {
            Some(&(_, only)) if only != level => format!("{name} is always at level {only}, and cannot be at {level}."),
            None if name == FormatLevel::FEATURE => {
                format = Some(FormatLevel(level));
                continue;
            }
            None if level != 0 => format!("There is no feature {name:?} to be at level {level}."),
            _ => continue,
        };
        return Err(ApiError::new(ErrorCode::InvalidUpdateVersion, problem));
    }
    let Some(level) = format else { return Ok(()) };
    call.broker
        .forward_to_controller(
            RaiseFormat { level, validate_only: request.validate_only },
            admin_deadline(request.timeout_ms),
        )
        .await
}
