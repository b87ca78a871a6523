//! Fuzzes JAAS files.

use floodmark_config::JaasFile;

pub fn run(input: &[u8]) -> bool {
    JaasFile::parse(input, "file").inspect_err(|error| assert!(!error.0.contains('\n'), "{error}")).is_ok()
}

pub fn samples() -> Vec<Vec<u8>> {
    let file = "// users\nKafkaServer {\n  a.PlainLoginModule required /* é */ user_a=\"b\\\"\" c='d' e=f;\n};\r\n\
        inside.KafkaServer { Krb5LoginModule optional; ScramLoginModule sufficient; };";
    vec![file.into()]
}
