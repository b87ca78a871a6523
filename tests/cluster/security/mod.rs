//! Tests of TLS, authentication and authorization. `tests/parity/secured` checks the authorization of every API.

mod commands;
mod ignored_settings;
mod logins;
mod nodes;
mod tls;

#[track_caller]
fn assert_contains(output: &str, expected: &str) {
    assert!(output.contains(expected), "{expected:?} is not in:\n{output}");
}
