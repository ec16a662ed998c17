use std::{io::Write, net::Ipv4Addr, process::Command, sync::Barrier};

use super::*;

const LONG: Duration = Duration::from_secs(120);

fn new_id() -> UniqueId {
    UniqueId::listening_on(Ipv4Addr::LOCALHOST.into()).unwrap()
}

/// Runs `body` on a thread for each place, which is a rank and a number of ranks.
fn meet<T: Send>(
    id: UniqueId,
    places: &[(usize, usize)],
    body: impl Fn(Meeting) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let attend = |&(rank, ranks)| Meeting::join(id, rank, ranks, LONG).and_then(&body);
    thread::scope(|scope| {
        let threads = Vec::from_iter(places.iter().map(|place| scope.spawn(|| attend(place))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn an_id_survives_its_bytes_and_no_other_bytes_are_one() {
    let id = UniqueId { address: "[2001:db8::1]:65535".parse().unwrap(), token: Token::MAX };
    assert!(UniqueId::from_bytes(&id.to_bytes()) == Some(id));
    assert!(UniqueId::from_bytes(&[0; UniqueId::BYTES]).is_none());
}

#[test]
fn ranks_gather_in_their_order_whoever_else_calls() {
    let id = new_id();
    TcpStream::connect(id.address).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert!(Meeting::join(UniqueId { token: !id.token, ..id }, 0, 1, LONG).is_err());

    let gathered = meet(id, &[(2, 3), (0, 3), (1, 3)], |mut meeting| {
        let rank = meeting.rank();
        Ok((meeting.all_gather::<usize>(&rank)?, meeting.all_gather::<String>(&"x".repeat(rank))?))
    });
    let expected = (vec![0, 1, 2], ["", "x", "xx"].map(String::from).to_vec());
    assert_eq!(gathered, vec![Ok(expected); 3]);
}

#[test]
fn ranks_that_never_come_are_named() {
    let waited = Duration::from_secs(1);
    let refusal = Meeting::join(new_id(), 1, 3, waited).err();
    let ranks = vec![0, 2];
    assert_eq!(refusal, Some(Error::RanksMissing { ranks, step: "start".into(), waited }));
}

#[test]
fn a_rank_that_joins_and_then_stays_silent_is_named() {
    let (id, waited, has_failed) = (new_id(), Duration::from_secs(2), Barrier::new(2));
    let refusal = thread::scope(|scope| {
        scope.spawn(|| (Meeting::join(id, 1, 2, waited), has_failed.wait()));
        let outcome =
            Meeting::join(id, 0, 2, waited).and_then(|mut own| own.all_gather::<u8>(&0u8));
        has_failed.wait();
        outcome.err()
    });
    assert_eq!(refusal, Some(Error::RanksMissing { ranks: vec![1], step: "start".into(), waited }));
}

#[test]
fn a_suspension_does_not_use_up_the_patience() {
    const PATIENCE: Duration = Duration::from_secs(3);
    // The naps let the relay begin its wait before, and look at its clock after.
    let nap = || thread::sleep(Duration::from_millis(100));
    let suspend_this_process = || {
        nap();
        let script = "kill -STOP $PPID; sleep 4; kill -CONT $PPID";
        assert!(Command::new("sh").args(["-c", script]).status().unwrap().success());
        nap();
    };
    let (id, has_resumed) = (new_id(), Barrier::new(2));
    let gathered = thread::scope(|scope| {
        let first = scope.spawn(|| {
            let meeting = Meeting::join(id, 0, 2, PATIENCE);
            suspend_this_process();
            has_resumed.wait();
            meeting?.all_gather::<u8>(&0u8)
        });
        suspend_this_process();
        let meeting = Meeting::join(id, 1, 2, PATIENCE);
        has_resumed.wait();
        nap();
        [meeting.and_then(|mut own| own.all_gather::<u8>(&1u8)), first.join().unwrap()]
    });
    assert_eq!(gathered, [Ok(vec![0, 1]), Ok(vec![0, 1])]);
}

#[test]
fn a_rank_that_leaves_is_named() {
    let outcomes = meet(new_id(), &[(0, 2), (1, 2)], |mut meeting| match meeting.rank() {
        0 => meeting.all_gather::<u8>(&0u8).map(drop),
        _ => Ok(()),
    });
    assert!(outcomes[0].clone().unwrap_err().to_string().starts_with("rank 1 left"));
}

#[test]
fn ranks_in_conflict_all_hear_of_it() {
    for (places, words) in [([(1, 3), (1, 3)], "as rank 1"), ([(0, 2), (1, 3)], "rank 1 has 3")] {
        for outcome in meet(new_id(), &places, |_| Ok(())) {
            assert!(matches!(&outcome, Err(Error::Mismatch(why)) if why.contains(words)));
        }
    }
}
