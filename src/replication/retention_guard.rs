//! Keeping a restore of older metadata from deleting records.
//!
//! A backup may give a topic a shorter retention than the topic was given later. So each broker records the retention
//! settings that it acts on (`retention_file.rs`). After a restore, it has the controller change any setting that would
//! delete more than the recorded one. Until then the broker deletes nothing. It also reports no logs, and without those
//! reports no partition gets a leader.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::split_list;
use floodmark_config::table::CLEANUP_POLICY;
use floodmark_controller::MetadataUpdate;
use floodmark_metadata::decide::{AlterSettings, SettingEdit, SettingsTarget, parse_limit};
use floodmark_metadata::{MetadataChange, MetadataImage, MetadataRecord, Topic};
use floodmark_storage::Log;
use floodmark_wire::TopicId;

use crate::ReplicaManager;
use crate::replicas::ReplicaContext;
use crate::retention_file::{RETENTION_LIMITS, RetentionFile, RetentionSettings};

impl ReplicaContext {
    /// False from a metadata restore until this broker has checked the restored settings against its retention file.
    pub fn may_delete_records(&self) -> bool {
        *self.restore_checked_ms.borrow() >= Some(self.control.metadata.image().controller_history.restored_ms())
    }
}

/// Keeps the retention file up to date, and corrects the settings after each restore.
pub async fn run(replicas: ReplicaManager) {
    let context = &replicas.context;
    let (image, mut updates) = context.control.metadata.subscribe();
    let mut update = MetadataUpdate { image, changes: None };
    let stored = load_retention_files(context).await;
    let mut file = stored.iter().flatten().max_by_key(|file| (file.since.restored_ms, file.since.version)).cloned();
    // A directory may be new, or have lost its file.
    let mut is_unsaved = stored.iter().any(|stored_file| *stored_file != file);
    loop {
        if let Some(newer) = file.as_ref().filter(|file| file.is_undone_by(&update.image)) {
            protect_records(&replicas, &newer.settings).await;
            // Skip to the newest image, so that the file never holds the backup's settings on the way to the corrected
            // ones.
            while let Ok(next) = updates.try_recv() {
                update = MetadataUpdate { image: next.image, changes: None };
            }
        }
        is_unsaved |= update_retention_file(context, &mut file, &update);
        context.restore_checked_ms.send_if_different(Some(update.image.controller_history.restored_ms()));
        if is_unsaved
            && updates.is_empty()
            && let Some(file) = &file
        {
            is_unsaved = !save_retention_file(context, file.clone()).await;
        }
        let Some(next) = updates.recv().await else { return };
        update = next;
    }
}

/// Applies a metadata update to the file's contents in memory. Returns whether they have changed.
fn update_retention_file(context: &ReplicaContext, file: &mut Option<RetentionFile>, update: &MetadataUpdate) -> bool {
    let Some(position) = update.image.position() else { return false };
    let is_new = file.as_ref().is_none_or(|file| update.image.is_restored_since(file.since));
    let file = file.get_or_insert(RetentionFile { since: position, settings: RetentionSettings::default() });
    let has_changed = update_settings(context, &mut file.settings, update) || is_new;
    if has_changed {
        file.since = position;
    }
    has_changed
}

/// Brings `settings` into line with an update, and returns whether that has changed them.
fn update_settings(
    context: &ReplicaContext,
    settings: &mut RetentionSettings,
    MetadataUpdate { image, changes }: &MetadataUpdate,
) -> bool {
    let topic_of = |change: &MetadataChange| match change {
        MetadataChange::Put(MetadataRecord::Topic(topic)) => Some(topic.id),
        MetadataChange::RemoveTopic(id) => Some(*id),
        _ => None,
    };
    let touched: Vec<TopicId> = match changes {
        Some(changes) => changes.iter().filter_map(topic_of).collect(),
        None => {
            // A topic that the image lacks may have a quarantined log here, and come back with a later restore. So its
            // recorded settings are kept as long as there are any stray logs.
            let has_strays = !context.store.strays().is_empty();
            let recorded = settings.topic_ids().into_iter().filter(|_| !has_strays);
            image.topics().map(|topic| topic.id).chain(recorded).collect()
        }
    };
    let mut has_changed = settings.update_defaults(image, context.broker.id);
    for id in touched {
        has_changed |= settings.update_topic(image, id);
    }
    has_changed
}

/// Has the controller change each restored setting that would delete records which the `recorded` settings kept.
/// Returns once the replicas have the changes.
async fn protect_records(replicas: &ReplicaManager, recorded: &RetentionSettings) {
    let context = &replicas.context;
    let mut images = replicas.watch_image();
    let restored_ms = context.control.metadata.image().controller_history.restored_ms();
    images.wait_until(|image| image.controller_history.restored_ms() >= restored_ms).await;
    let image = replicas.image();
    let held = replicas.all().into_iter().filter(|replica| replica.inspect_log(Log::has_directory));
    let topic_ids = BTreeSet::from_iter(held.map(|replica| replica.id().topic));
    for topic in topic_ids.into_iter().filter_map(|id| image.topic(id)) {
        for (name, edit) in protective_edits(context, recorded, &image, topic) {
            let edits = vec![(name.to_owned(), edit)];
            let target = SettingsTarget::Topic(topic.id);
            let request = AlterSettings { target, replaces_all: false, edits, validate_only: false };
            match context.controller_client.submit(request).await {
                Ok(((), version)) => images.wait_until(|image| image.version >= version).await,
                Err(refusal) => tracing::error!("{name} of the topic {} cannot be changed: {refusal}", topic.name),
            }
        }
    }
}

/// The edits that stop `topic` from losing records under `image` which it kept under the `recorded` settings.
fn protective_edits(
    context: &ReplicaContext,
    recorded: &RetentionSettings,
    image: &MetadataImage,
    topic: &Topic,
) -> Vec<(&'static str, SettingEdit)> {
    let node = &context.control.config.values;
    let sources = image.setting_sources(&topic.overrides, context.broker.id, node);
    let mut edits = Vec::new();
    for setting in RETENTION_LIMITS.into_iter().chain([&CLEANUP_POLICY]) {
        let name = setting.setting.name;
        let former = recorded.value(setting, topic.id, node);
        let (restored, _) = setting.resolve(sources);
        let edit = if name == CLEANUP_POLICY.setting.name {
            // Policies are only ever removed. The file may be stale, and a policy added from it would delete records.
            let (common_policies, new_policies): (Vec<_>, Vec<_>) =
                split_list(&restored).partition(|&policy| split_list(&former).any(|old| old == policy));
            (!new_policies.is_empty()).then(|| SettingEdit::Restrict(common_policies.join(",")))
        } else {
            (parse_limit(&restored) < parse_limit(&former)).then(|| SettingEdit::Raise(former.clone()))
        };
        if let Some(edit @ (SettingEdit::Restrict(value) | SettingEdit::Raise(value))) = &edit {
            tracing::warn!(
                "the restored metadata gives the topic {} {name}={restored}, which would delete records that \
                 {name}={former} has kept; it is changed to {value:?}",
                topic.name
            );
            edits.push((name, edit.clone()));
        }
    }
    edits
}

/// Reads the retention file of each online directory.
async fn load_retention_files(context: &Arc<ReplicaContext>) -> Vec<Option<RetentionFile>> {
    let job_context = context.clone();
    let load = move || {
        let online = job_context.store.directories().filter(|&(_, is_online)| is_online);
        online.map(|(path, _)| RetentionFile::load(&*job_context.host.disk, path)).collect()
    };
    context.host.blocking(load).await
}

/// Writes the file to each online directory, and returns whether all the writes succeeded. A failure does not take a
/// directory offline: the logs in it will find and report the fault.
async fn save_retention_file(context: &Arc<ReplicaContext>, file: RetentionFile) -> bool {
    let job_context = context.clone();
    let save = move || {
        let mut is_saved = true;
        for (path, _) in job_context.store.directories().filter(|&(_, is_online)| is_online) {
            if let Err(error) = file.save(&*job_context.host.disk, path) {
                tracing::debug!("the retention settings are not saved: {error}");
                is_saved = false;
            }
        }
        is_saved
    };
    context.host.blocking(save).await
}
