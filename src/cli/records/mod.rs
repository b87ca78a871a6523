//! What `consume`, `topics export` and `topics import` share: choosing records, reading them, and their JSON form.

pub mod json;
mod last;
mod reader;
mod selection;
mod stalls;

pub use reader::TopicReader;
pub use selection::{ReadEnd, RecordSelection};
pub use stalls::StallReporter;
