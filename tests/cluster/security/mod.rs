//! TLS, logins, and who may do what. `tests/parity` walks every API.

mod commands;
mod ignored_settings;
mod logins;
mod nodes;
mod tls;

#[track_caller]
fn assert_contains(said: &str, words: &str) {
    assert!(said.contains(words), "{words:?} is not in:\n{said}");
}
