//! Keeping a restore of older metadata from deleting records.
//!
//! A backup may have a shorter retention than a topic was given since. So each broker notes the settings that it acts on,
//! and after a restore it gives back to the controller those that keep more. Until then it deletes nothing, and reports no
//! log, without which no partition gets a leader.

use std::collections::BTreeSet;
use std::sync::Arc;

use floodmark_config::split_list;
use floodmark_config::table::CLEANUP_POLICY;
use floodmark_controller::Update;
use floodmark_metadata::decide::{AlterSettings, Edit, Subject, as_limit};
use floodmark_metadata::{Change, Image, Record, Topic};
use floodmark_wire::TopicId;

use crate::Replicas;
use crate::replicas::Shared;
use crate::retention_note::{LIMITS, RetentionNote, RetentionSettings};

impl Shared {
    /// False from a restore until this broker has given its retention settings back.
    pub fn may_delete_records(&self) -> bool {
        *self.restore_checked_ms.borrow() >= Some(self.control.feed.image().lineage.restored_ms())
    }
}

/// Keeps the note up to date, for as long as it runs.
pub async fn run(replicas: Replicas) {
    let shared = &replicas.shared;
    let (image, mut updates) = shared.control.feed.updates();
    let mut update = Update { image, changes: None };
    let mut note = load(shared).await;
    // A directory may be new, or have lost its file.
    let mut is_unsaved = true;
    loop {
        let image = &update.image;
        let restored_over = note.as_ref().filter(|note| image.is_restored_since(note.since));
        let is_restored = restored_over.is_some();
        if let Some(newer) = restored_over.filter(|note| !image.descends_from(note.since)) {
            give_back(&replicas, &newer.settings).await;
            // The note must not pass through the backup's settings on its way to those that were given back.
            while let Ok(next) = updates.try_recv() {
                update = Update { image: next.image, changes: None };
            }
        }
        if let Some(position) = update.image.position() {
            let note = note.get_or_insert(RetentionNote { since: position, settings: RetentionSettings::default() });
            if follow(shared, &mut note.settings, &update) || is_restored {
                note.since = position;
                is_unsaved = true;
            }
        }
        shared.restore_checked_ms.send_if_different(Some(update.image.lineage.restored_ms()));
        if let Some(note) = note.as_ref().filter(|_| is_unsaved && updates.is_empty()) {
            is_unsaved = !save(shared, note.clone()).await;
        }
        let Some(next) = updates.recv().await else { return };
        update = next;
    }
}

/// Brings `settings` into line with an update, and returns whether that has changed them.
fn follow(shared: &Shared, settings: &mut RetentionSettings, Update { image, changes }: &Update) -> bool {
    let topic_of = |change: &Change| match change {
        Change::Put(Record::Topic(topic)) => Some(topic.id),
        Change::RemoveTopic(id) => Some(*id),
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

/// Ends once the replicas act on what was given back.
async fn give_back(replicas: &Replicas, noted: &RetentionSettings) {
    let shared = &replicas.shared;
    let mut images = replicas.images();
    let restored_ms = shared.control.feed.image().lineage.restored_ms();
    images.wait_until(|image| image.lineage.restored_ms() >= restored_ms).await;
    let image = replicas.image();
    let held = replicas.all().into_iter().filter(|replica| replica.has_data());
    let topic_ids = BTreeSet::from_iter(held.map(|replica| replica.id().topic));
    for topic in topic_ids.into_iter().filter_map(|id| image.topic(id)) {
        for (name, edit) in edits_for(shared, noted, &image, topic) {
            let edits = vec![(name.to_owned(), edit)];
            let subject = Subject::Topic(topic.id);
            match shared.link.submit(AlterSettings { subject, replaces_all: false, edits, validate_only: false }).await
            {
                Ok(((), version)) => images.wait_until(|image| image.version >= version).await,
                Err(refusal) => tracing::error!("{name} of the topic {} cannot be set back: {refusal}", topic.name),
            }
        }
    }
}

/// The edits that keep `topic` from losing records under `image` which it kept under `noted`.
fn edits_for(shared: &Shared, noted: &RetentionSettings, image: &Image, topic: &Topic) -> Vec<(&'static str, Edit)> {
    let node = &shared.control.config.values;
    let sources = image.sources(&topic.overrides, shared.broker.id, node);
    let mut edits = Vec::new();
    for setting in LIMITS.into_iter().chain([&CLEANUP_POLICY]) {
        let name = setting.setting.name;
        let former = noted.value(setting, topic.id, node);
        let (restored, _) = setting.resolve(sources);
        let edit = if name == CLEANUP_POLICY.setting.name {
            let has_new_policy = split_list(&restored).any(|policy| split_list(&former).all(|old| old != policy));
            has_new_policy.then(|| Edit::Set(former.clone()))
        } else {
            (as_limit(&restored) < as_limit(&former)).then(|| Edit::Raise(former.clone()))
        };
        if let Some(edit) = edit {
            tracing::warn!(
                "the restored metadata gives the topic {} {name}={restored}, which would delete records that it has kept; \
                 it is set back to {former}",
                topic.name
            );
            edits.push((name, edit));
        }
    }
    edits
}

/// The newest note in any directory.
async fn load(shared: &Arc<Shared>) -> Option<RetentionNote> {
    let owned = shared.clone();
    let load = move || {
        let working = owned.store.directories().filter(|&(_, works)| works);
        let notes = working.filter_map(|(path, _)| RetentionNote::load(&*owned.host.disk, path));
        notes.max_by_key(|note| (note.since.restored_ms, note.since.version))
    };
    shared.host.blocking(load).await
}

/// Returns whether every directory has it. It is for the logs in a directory to report that directory's fault.
async fn save(shared: &Arc<Shared>, note: RetentionNote) -> bool {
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
