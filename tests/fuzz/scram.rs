//! Fuzzes SCRAM. The input is parsed as each of the four messages, by the side that receives that message. Only the
//! correct proof may authenticate.

use std::sync::LazyLock;

use floodmark_config::ScramHash;
use floodmark_security::sasl::scram::{
    ClientFirstMessage, SaltedPassword, ScramChallenge, ScramClient, ServerFirstMessage,
};

/// One successful exchange: the state of both sides, and the four messages in order.
struct ScramExchange {
    salted: SaltedPassword,
    client: ScramClient,
    challenge: ScramChallenge,
    server_first: ServerFirstMessage,
    messages: [Vec<u8>; 4],
}

static EXCHANGE: LazyLock<ScramExchange> = LazyLock::new(|| {
    let salted = SaltedPassword::new(ScramHash::Sha256, &"password".into(), b"salt".into(), 4096);
    let (client, first) = ScramClient::begin("a=b,c", "client", false);
    let (challenge, second) =
        ClientFirstMessage::parse(&first).unwrap().challenge(salted.hash, salted.credential(), "server");
    let server_first = client.read_server_first(&second).unwrap();
    let third = server_first.client_final_message(&salted);
    let fourth = challenge.verify(&third).unwrap().unwrap();
    ScramExchange { salted, client, challenge, server_first, messages: [first, second, third, fourth] }
});

pub fn run(input: &[u8]) -> bool {
    let ScramExchange { salted, client, challenge, server_first, messages: [.., proof, signature] } = &*EXCHANGE;
    let client_first = ClientFirstMessage::parse(input).map(|client_first| {
        assert_eq!(
            ClientFirstMessage::parse(&ScramClient::begin(&client_first.user, "n", false).1).unwrap().user,
            client_first.user
        );
        client_first.challenge(salted.hash, salted.credential(), "server")
    });
    let is_proven = matches!(challenge.verify(input), Ok(Some(_)));
    assert_eq!(is_proven, input == proof);
    let is_signed = server_first.verify_server_final(salted, input).is_ok();
    assert!(!is_signed || input.starts_with(signature));
    [client_first.is_ok(), client.read_server_first(input).is_ok(), is_proven, is_signed].contains(&true)
}

pub fn samples() -> Vec<Vec<u8>> {
    EXCHANGE.messages.clone().into()
}
