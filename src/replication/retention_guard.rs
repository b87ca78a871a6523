//! Keeping a restore of older metadata from deleting records.
//!
//! A backup may have a shorter retention than a topic was given since. So each broker notes the settings that it acts on,
//! and after a restore it has the controller change those that would delete more. Until then it deletes nothing, and
//! reports no log, without which no partition gets a leader.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::split_list;
use floodmark_config::table::CLEANUP_POLICY;
use floodmark_controller::MetadataUpdate;
use floodmark_metadata::decide::{AlterSettings, SettingEdit, SettingsTarget, parse_limit};
use floodmark_metadata::{MetadataChange, MetadataImage, MetadataRecord, Topic};
use floodmark_wire::TopicId;

use crate::ReplicaManager;
use crate::replicas::ReplicaContext;
use crate::retention_file::{RETENTION_LIMITS, RetentionFile, RetentionSettings};

impl ReplicaContext {
    /// False from a restore until this broker has checked the restored settings against its note.
    pub fn may_delete_records(&self) -> bool {
        *self.restore_checked_ms.borrow() >= Some(self.control.metadata.image().controller_history.restored_ms())
    }
}

/// Keeps the note up to date, and corrects the settings after each restore, for as long as it runs.
pub async fn run(replicas: ReplicaManager) {
    let shared = &replicas.context;
    let (image, mut updates) = shared.control.metadata.subscribe();
    let mut update = MetadataUpdate { image, changes: None };
    let stored = load_retention_files(shared).await;
    let mut note = stored.iter().flatten().max_by_key(|note| (note.since.restored_ms, note.since.version)).cloned();
    // A directory may be new, or have lost its file.
    let mut is_unsaved = stored.iter().any(|each| *each != note);
    loop {
        if let Some(newer) = note.as_ref().filter(|note| note.is_undone_by(&update.image)) {
            protect_records(&replicas, &newer.settings).await;
            // The note must not pass through the backup's settings on its way to the corrected ones.
            while let Ok(next) = updates.try_recv() {
                update = MetadataUpdate { image: next.image, changes: None };
            }
        }
        is_unsaved |= update_retention_file(shared, &mut note, &update);
        shared.restore_checked_ms.send_if_different(Some(update.image.controller_history.restored_ms()));
        if let Some(note) = note.as_ref().filter(|_| is_unsaved && updates.is_empty()) {
            is_unsaved = !save_retention_file(shared, note.clone()).await;
        }
        let Some(next) = updates.recv().await else { return };
        update = next;
    }
}

/// Returns whether the note has changed.
fn update_retention_file(shared: &ReplicaContext, note: &mut Option<RetentionFile>, update: &MetadataUpdate) -> bool {
    let Some(position) = update.image.position() else { return false };
    let is_new = note.as_ref().is_none_or(|note| update.image.is_restored_since(note.since));
    let note = note.get_or_insert(RetentionFile { since: position, settings: RetentionSettings::default() });
    let has_changed = update_settings(shared, &mut note.settings, update) || is_new;
    if has_changed {
        note.since = position;
    }
    has_changed
}

/// Brings `settings` into line with an update, and returns whether that has changed them.
fn update_settings(
    shared: &ReplicaContext,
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
            // A topic that the image lacks may be kept aside, and come back with a later restore.
            let has_strays = !shared.store.strays().is_empty();
            let noted = settings.topic_ids().into_iter().filter(|_| !has_strays);
            image.topics().map(|topic| topic.id).chain(noted).collect()
        }
    };
    let mut has_changed = settings.update_defaults(image, shared.broker.id);
    for id in touched {
        has_changed |= settings.update_topic(image, id);
    }
    has_changed
}

/// Changes each restored setting that would delete records which `noted` kept. Ends once the replicas act on the changes.
async fn protect_records(replicas: &ReplicaManager, noted: &RetentionSettings) {
    let shared = &replicas.context;
    let mut images = replicas.watch_image();
    let restored_ms = shared.control.metadata.image().controller_history.restored_ms();
    images.wait_until(|image| image.controller_history.restored_ms() >= restored_ms).await;
    let image = replicas.image();
    let held = replicas.all().into_iter().filter(|replica| replica.has_data());
    let topic_ids = BTreeSet::from_iter(held.map(|replica| replica.id().topic));
    for topic in topic_ids.into_iter().filter_map(|id| image.topic(id)) {
        for (name, edit) in protective_edits(shared, noted, &image, topic) {
            let edits = vec![(name.to_owned(), edit)];
            let subject = SettingsTarget::Topic(topic.id);
            match shared
                .controller_client
                .submit(AlterSettings { target: subject, replaces_all: false, edits, validate_only: false })
                .await
            {
                Ok(((), version)) => images.wait_until(|image| image.version >= version).await,
                Err(refusal) => tracing::error!("{name} of the topic {} cannot be changed: {refusal}", topic.name),
            }
        }
    }
}

/// The edits that keep `topic` from losing records under `image` which it kept under `noted`.
fn protective_edits(
    shared: &ReplicaContext,
    noted: &RetentionSettings,
    image: &MetadataImage,
    topic: &Topic,
) -> Vec<(&'static str, SettingEdit)> {
    let node = &shared.control.config.values;
    let sources = image.setting_sources(&topic.overrides, shared.broker.id, node);
    let mut edits = Vec::new();
    for setting in RETENTION_LIMITS.into_iter().chain([&CLEANUP_POLICY]) {
        let name = setting.setting.name;
        let former = noted.value(setting, topic.id, node);
        let (restored, _) = setting.resolve(sources);
        let edit = if name == CLEANUP_POLICY.setting.name {
            // Policies are only removed. The note may be stale, and a policy added from it would delete records.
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

/// The note in each directory that works.
async fn load_retention_files(shared: &Arc<ReplicaContext>) -> Vec<Option<RetentionFile>> {
    let owned = shared.clone();
    let load = move || {
        let working = owned.store.directories().filter(|&(_, works)| works);
        working.map(|(path, _)| RetentionFile::load(&*owned.host.disk, path)).collect()
    };
    shared.host.blocking(load).await
}

/// Returns whether every directory has it. It is for the logs in a directory to report that directory's fault.
async fn save_retention_file(shared: &Arc<ReplicaContext>, note: RetentionFile) -> bool {
    let owned = shared.clone();
    let save = move || {
        let mut is_saved = true;
        for (path, _) in owned.store.directories().filter(|&(_, works)| works) {
            if let Err(error) = note.save(&*owned.host.disk, path) {
                tracing::debug!("the retention settings are not saved: {error}");
                is_saved = false;
            }
        }
        is_saved
    };
    shared.host.blocking(save).await
}
