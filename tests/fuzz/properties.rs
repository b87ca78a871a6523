//! Fuzzes the properties files of nodes and clients, including the JAAS login modules and the listeners in them.

use floodmark_config::{ClientSecurity, ConfigSources, NodeConfig, Properties, TopicConfig};

pub fn run(input: &[u8]) -> bool {
    let Ok(properties) = Properties::parse(input, "file") else { return false };
    let is_client_login =
        ClientSecurity::from_client_properties(&properties).is_ok_and(|(security, _)| security.login.is_some());
    match NodeConfig::new(&properties) {
        Ok(config) => {
            TopicConfig::new(ConfigSources::of_node(&config.values));
            true
        }
        Err(error) => {
            assert!(!error.0.contains('\n'), "an error has more than one line: {error}");
            is_client_login
        }
    }
}

pub fn samples() -> Vec<Vec<u8>> {
    let client = "security.protocol=SASL_SSL\nsasl.mechanism: PLAIN\n\
        sasl.jaas.config=PlainLoginModule required \\\n  username=\"\\u00e9\" password='a\\\\'b';\n";
    let utf16 = Vec::from_iter("\u{feff}log.dirs=/données\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    let nodes = [include_str!("../../config/node-1.properties"), include_str!("../../config/secure/node-1.properties")];
    nodes.into_iter().chain([client]).map(Vec::from).chain([utf16]).collect()
}
