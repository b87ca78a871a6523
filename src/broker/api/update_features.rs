//! UpdateFeatures. Floodmark's format level is the only feature that can change. Before v2 each feature has a result of
//! its own.

use floodmark_metadata::decide::RaiseFormat;
use floodmark_security::{Operation, Resource};
use floodmark_wire::{ApiError, ErrorCode, FormatLevel};
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{UpdateFeaturesRequest, UpdateFeaturesResponse};

use super::api_versions::FIXED_FEATURES;
use super::common::duplicates::deduplicate;
use super::common::errors::code_and_message;
use super::common::timeouts::admin_deadline;
use super::{Handler, RequestContext};

impl Handler for UpdateFeaturesRequest {
    async fn handle(self, context: &RequestContext<'_>) -> UpdateFeaturesResponse {
        let (code, message) = code_and_message(update_features(context, &self).await);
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

async fn update_features(context: &RequestContext<'_>, request: &UpdateFeaturesRequest) -> Result<(), ApiError> {
    context.authorize_with_reason(Operation::Alter, Resource::Cluster)?;
    let mut format_level = None;
    for update in &request.feature_updates {
        let name = update.feature.as_str();
        let level = update.max_version_level;
        let problem = match FIXED_FEATURES.iter().find(|(known, _)| *known == name) {
            Some(&(_, fixed_level)) if fixed_level != level => {
                format!("{name} is always at level {fixed_level}, and cannot be at {level}.")
            }
            None if name == FormatLevel::FEATURE => {
                format_level = Some(FormatLevel(level));
                continue;
            }
            None if level != 0 => format!("There is no feature {name:?} to be at level {level}."),
            _ => continue,
        };
        return Err(ApiError::new(ErrorCode::InvalidUpdateVersion, problem));
    }
    let Some(level) = format_level else { return Ok(()) };
    let decision = RaiseFormat { level, validate_only: request.validate_only };
    context.forward_to_controller(decision, admin_deadline(request.timeout_ms)).await
}
