//! SCRAM: each of its four messages, at the end that reads it. Only the right proof logs anybody in.

use std::sync::LazyLock;

use floodmark_config::ScramHash;
use floodmark_security::sasl::scram::{
    ClientFirstMessage, SaltedPassword, ScramChallenge, ScramClient, ServerFirstMessage,
};

struct ScramExchange {
    salted: SaltedPassword,
    attempt: ScramClient,
    challenge: ScramChallenge,
    demand: ServerFirstMessage,
    messages: [Vec<u8>; 4],
}

static EXCHANGE: LazyLock<ScramExchange> = LazyLock::new(|| {
    let salted = SaltedPassword::new(ScramHash::Sha256, &"password".into(), b"salt".into(), 4096);
    let (attempt, first) = ScramClient::begin("a=b,c", "client");
    let (challenge, second) =
        ClientFirstMessage::parse(&first).unwrap().challenge(salted.hash, salted.credential(), "server");
    let demand = attempt.read_server_first(&second).unwrap();
    let third = demand.client_final_message(&salted);
    let fourth = challenge.verify(&third).unwrap().unwrap();
    ScramExchange { salted, attempt, challenge, demand, messages: [first, second, third, fourth] }
});

pub fn run(input: &[u8]) -> bool {
    let ScramExchange { salted, attempt, challenge, demand, messages: [.., proof, signature] } = &*EXCHANGE;
    let opening = ClientFirstMessage::parse(input).map(|opening| {
        assert_eq!(ClientFirstMessage::parse(&ScramClient::begin(&opening.user, "n").1).unwrap().user, opening.user);
        opening.challenge(salted.hash, salted.credential(), "server")
    });
    let is_proven = matches!(challenge.verify(input), Ok(Some(_)));
    assert_eq!(is_proven, input == proof);
    let is_signed = demand.verify_server_final(salted, input).is_ok();
    assert!(!is_signed || input.starts_with(signature));
    [opening.is_ok(), attempt.read_server_first(input).is_ok(), is_proven, is_signed].contains(&true)
}

pub fn samples() -> Vec<Vec<u8>> {
    EXCHANGE.messages.clone().into()
}
