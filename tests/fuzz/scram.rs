//! SCRAM: each of its four messages, at the end that reads it. Only the right proof logs anybody in.

use std::sync::LazyLock;

use floodmark_config::ScramHash;
use floodmark_security::sasl::scram::{Attempt, Challenge, Demand, Opening, Salted};

struct Login {
    salted: Salted,
    attempt: Attempt,
    challenge: Challenge,
    demand: Demand,
    messages: [Vec<u8>; 4],
}

static LOGIN: LazyLock<Login> = LazyLock::new(|| {
    let salted = Salted::new(ScramHash::Sha256, &"password".into(), b"salt".into(), 4096);
    let (attempt, first) = Attempt::begin("a=b,c", "client");
    let (challenge, second) = Opening::parse(&first).unwrap().challenge(salted.hash, salted.credential(), "server");
    let demand = attempt.read(&second).unwrap();
    let third = demand.proof(&salted);
    let fourth = challenge.verify(&third).unwrap().unwrap();
    Login { salted, attempt, challenge, demand, messages: [first, second, third, fourth] }
});

pub fn run(input: &[u8]) -> bool {
    let Login { salted, attempt, challenge, demand, messages: [.., proof, signature] } = &*LOGIN;
    let opening = Opening::parse(input).map(|opening| {
        assert_eq!(Opening::parse(&Attempt::begin(&opening.user, "n").1).unwrap().user, opening.user);
        opening.challenge(salted.hash, salted.credential(), "server")
    });
    let is_proven = matches!(challenge.verify(input), Ok(Some(_)));
    assert_eq!(is_proven, input == proof);
    let is_signed = demand.check(salted, input).is_ok();
    assert!(!is_signed || input.starts_with(signature));
    [opening.is_ok(), attempt.read(input).is_ok(), is_proven, is_signed].contains(&true)
}

pub fn samples() -> Vec<Vec<u8>> {
    LOGIN.messages.clone().into()
}
