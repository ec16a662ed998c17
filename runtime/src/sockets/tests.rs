use super::*;

const TOKEN: JobToken = [7; 16];

fn pair() -> [Channel; 2] {
    let mut channels = [0, 1].map(|rank| Channel::bind(rank, false).unwrap().0);
    let addresses: Vec<_> = channels.iter().map(|channel| channel.address().unwrap()).collect();
    channels.iter_mut().for_each(|channel| channel.join(TOKEN, addresses.clone()));
    channels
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
fn a_wrong_token_or_an_oversized_message_drops_the_connection() {
    let [_, mut channel] = pair();
    let framed = |parts: &[&[u8]]| {
        let mut bytes = Vec::new();
        parts.iter().for_each(|part| frame(&mut bytes, part));
        bytes
    };
    let greeting = |token: JobToken| [&token[..], &[0; 4]].concat();
    let openings = [
        framed(&[&greeting([8; 16]), b"hello"]),
        b"GET / HTTP/1.1\r\n\r\n".into(),
        [framed(&[&greeting(TOKEN)]), u32::MAX.to_le_bytes().into()].concat(),
    ];
    let mut strangers = openings.map(|opening| {
        let mut stranger = std::net::TcpStream::connect(channel.address().unwrap()).unwrap();
        stranger.write_all(&opening).unwrap();
        stranger
    });
    assert_eq!(events(&mut channel, None, 1), []);
    for stranger in &mut strangers {
        assert!(matches!(stranger.read(&mut [0]), Ok(0) | Err(_)));
    }
    assert!(channel.connections.is_empty());
}
