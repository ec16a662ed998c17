use std::time::Instant;

use std::{net::SocketAddr, sync::Barrier, thread};

use super::*;

const TOKEN: JobToken = [7; 16];

/// Channels that know each other by contacts that `alter` has had its way with.
fn job<const RANKS: usize>(alter: impl FnOnce(&mut [Contact])) -> [Channel; RANKS] {
    let bound = std::array::from_fn(|rank| Channel::bind(rank, false).unwrap());
    let mut contacts: Vec<_> = bound.iter().map(|(_, contact, _)| contact.clone()).collect();
    alter(&mut contacts);
    bound.map(|(mut channel, ..)| {
        channel.join(TOKEN, contacts.clone());
        channel
    })
}

fn pair() -> [Channel; 2] {
    job(|_| ())
}

/// An address that refuses connections for as long as the streams hold its port.
fn refusing_address() -> (SocketAddr, [std::net::TcpStream; 2]) {
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let caller = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (listener.local_addr().unwrap(), [caller, listener.accept().unwrap().0])
}

/// What each rank would bring to the vote.
fn ballots<const RANKS: usize>(
    channels: &mut [Channel; RANKS],
) -> [crate::types::Result<()>; RANKS] {
    let barrier = Barrier::new(RANKS);
    let vote = |own| {
        barrier.wait();
        own
    };
    thread::scope(|scope| {
        let ranks = channels.each_mut().map(|own| scope.spawn(move || own.close_ring(vote)));
        ranks.map(|rank| rank.join().unwrap())
    })
}

/// What `receiver` gets until it has `count` events, or a second has passed.
fn events(receiver: &mut Channel, mut sender: Option<&mut Channel>, count: usize) -> Vec<Event> {
    let (start, mut events) = (Instant::now(), Vec::new());
    while events.len() < count && start.elapsed() < Duration::from_secs(1) {
        sender.as_mut().map(|sender| sender.poll(Duration::ZERO));
        events.extend(receiver.poll(Duration::from_millis(5)));
    }
    events
}

#[test]
fn messages_arrive_whole_and_in_order_and_then_the_closing() {
    let [mut first, mut second] = pair();
    let large = vec![9; 1 << 20];
    first.send(1, &large);
    first.send(1, b"next");
    assert!(
        events(&mut second, Some(&mut first), 2)
            == [Event::Message(0, large), Event::Message(0, b"next".into())]
    );
    drop(first);
    assert_eq!(events(&mut second, None, 1), [Event::Closed(0)]);
}

#[test]
fn a_wrong_token_or_rank_or_an_oversized_message_drops_the_connection() {
    let [_, mut channel] = pair();
    let framed = |parts: &[&[u8]]| {
        let mut bytes = Vec::new();
        parts.iter().for_each(|part| frame(&mut bytes, part));
        bytes
    };
    let openings = [
        framed(&[&greeting([8; 16], 0, 1), b"hello"]),
        framed(&[&greeting(TOKEN, 0, 2), b"hello"]),
        b"GET / HTTP/1.1\r\n\r\n".into(),
        [framed(&[&greeting(TOKEN, 0, 1)]), u32::MAX.to_le_bytes().into()].concat(),
    ];
    let mut strangers = openings.map(|opening| {
        let mut stranger = std::net::TcpStream::connect(channel.contacts[1].addresses[0]).unwrap();
        stranger.write_all(&opening).unwrap();
        stranger
    });
    assert_eq!(events(&mut channel, None, 1), []);
    for stranger in &mut strangers {
        assert!(matches!(stranger.read(&mut [0]), Ok(0) | Err(_)));
    }
    assert!(channel.connections.is_empty());
}

#[test]
fn each_address_is_tried_until_one_connects() {
    let (refusing, _held) = refusing_address();
    let [mut first, mut second] = job(|contacts| contacts[1].addresses.insert(0, refusing));
    first.send(1, b"hello");
    assert_eq!(events(&mut second, Some(&mut first), 1), [Event::Message(0, b"hello".into())]);
}

#[test]
fn an_address_that_this_host_has_too_is_passed_over() {
    let contact = |addresses: &[&str]| Contact {
        addresses: addresses.iter().map(|address| address.parse().unwrap()).collect(),
        chosen_by: None,
    };
    let tried = |peer: Contact| {
        let dial = Dial::new(&contact(&["172.17.0.1:1", "192.0.2.1:1"]), &peer);
        let attempts = dial.outcome(1, &peer, |_| false).attempts;
        attempts.iter().map(|(address, _)| address.to_string()).collect::<Vec<_>>()
    };
    assert_eq!(tried(contact(&["172.17.0.1:2", "192.0.2.2:2", "127.0.0.1:2"])), ["192.0.2.2:2"]);
    assert_eq!(tried(contact(&["192.0.2.1:2"])), ["192.0.2.1:2"]);
}

#[test]
fn a_refusal_is_no_closing_and_names_the_addresses_and_the_cure() {
    let refusing = [refusing_address(), refusing_address()];
    let addresses = refusing.each_ref().map(|(address, _)| *address);
    let [mut first, _second] = job(|contacts| {
        let chosen_by = Some("NCCL_SOCKET_IFNAME=lo".into());
        contacts[1] = Contact { addresses: addresses.into(), chosen_by };
    });
    first.send(1, b"hello");
    let found = events(&mut first, None, 1);
    let [Event::Unreachable(unreachable)] = &found[..] else { panic!("{found:?}") };
    let message = unreachable.to_string();
    assert!(addresses.iter().all(|own| message.contains(&own.to_string())), "{message}");
    assert!(
        message.contains("NCCL_SOCKET_IFNAME=lo chose; set SYMHEAP_SOCKET_IFNAME"),
        "{message}"
    );
    assert!(first.is_flushed(1));
}

#[test]
fn the_ring_leaves_its_connections_open_and_no_message_behind() {
    let mut channels = job::<3>(|_| ());
    assert_eq!(ballots(&mut channels), [Ok(()), Ok(()), Ok(())]);
    let [mut first, second, _third] = channels;
    drop(second);
    assert_eq!(events(&mut first, None, 1), [Event::Closed(1)]);
}

#[test]
fn the_ring_fails_at_once_where_an_address_leads_to_nobody_or_to_another_rank() {
    let (refusing, _held) = refusing_address();
    for leads_to_rank in [None, Some(0)] {
        let mut channels = job::<4>(|contacts| {
            let address = leads_to_rank.map_or(refusing, |rank: usize| contacts[rank].addresses[0]);
            contacts[1].addresses = vec![address];
        });
        let start = Instant::now();
        let [first, rest @ ..] = ballots(&mut channels);
        assert!(first.unwrap_err().to_string().starts_with("rank 1 is unreachable at 127.0.0.1:"));
        assert_eq!(rest, [Ok(()), Ok(()), Ok(())]);
        assert!(start.elapsed() < Duration::from_secs(5));
    }
}
