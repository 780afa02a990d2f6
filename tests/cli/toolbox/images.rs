use serde_json::{Value, json};
use troupe_lab::{Fault, Reply, Request, World, script};

use super::{assert_each_has, results};
use crate::world;

/// Black, 4 by 2 pixels.
const PNG: &[u8] = b"\x89PNG\x0d\x0a\x1a\x0a\0\0\0\x0dIHDR\0\0\0\x04\0\0\0\x02\x08\0\0\0\0Z\xc3\x22\xbf\0\0\0\x0b\
    IDATx\xdac\x60\x80\x01\0\0\x0a\0\x01\xec\x24\x03\xb9\0\0\0\0IEND\xaeB\x60\x82";
const BASE64: &str = "iVBORw0KGgoAAAANSUhEUgAAAAQAAAACCAAAAABawyK/AAAAC0lEQVR42mNggAEAAAoAAewkA7kAAAAASUVORK5CYII=";

fn look() -> Reply {
    Reply::call("read_image", json!({"file_path": "a.png"}))
}

fn prompt(text: &str, data: &str) -> Value {
    json!({"sessionId": "s", "contentBlocks": [{"type": "text", "text": text}, {"type": "image", "data": data}]})
}

fn count(request: &Request, text: &str) -> usize {
    String::from_utf8_lossy(&request.bytes).matches(text).count()
}

fn stored(world: &World) -> Vec<std::path::PathBuf> {
    let entries = |folder: &std::path::Path| folder.read_dir().expect("it is a folder").flatten().map(|it| it.path());
    entries(&world.home().join("attachments/v1/objects")).flat_map(|folder| entries(&folder)).collect()
}

#[test]
fn images_of_prompts_and_results_reach_each_wire_and_are_stored_once() {
    let url = format!("data:image/png;base64,{BASE64}");
    let messages = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}});
    let responses = json!({"type": "input_image", "image_url": url, "detail": "auto"});
    let chat = json!({"type": "image_url", "image_url": {"url": url}});
    for (route, part, places) in [
        ("anthropic", messages, ["/messages/0/content", "/messages/2/content/0/content"]),
        ("openai", responses, ["/input/0/content", "/input/3/output"]),
        ("openai-compatible", chat, ["/messages/1/content", "/messages/4/content"]),
    ] {
        let (provider, world) = world();
        world.write("a.png", PNG);
        let sdk = troupe_lab::Sdk::spawn(&mut world.profile("sdk"));
        sdk.call("initialize", json!({"cwd": world.workspace(), "provider": route, "model": "mock"}));
        sdk.call("session/prompt", prompt(&script("t", [look()]), BASE64));
        assert_eq!(sdk.wait_turns("s", 1), ["completed"]);

        let body = provider.request("t", 1).json();
        for place in places {
            assert_eq!(body.pointer(&format!("{place}/1")), Some(&part), "{route} {place}");
        }
        assert_eq!(stored(&world).len(), 1);
        assert!(!json!(sdk.events("s")).to_string().contains(BASE64), "the log holds the image");
    }
}

#[test]
fn a_fake_or_forbidden_image_is_refused_on_entry_and_a_large_one_shrinks() {
    let (provider, mut world) = world();
    world.patch("- {id: attachment-local, config: {maxImageBytes: 99, normalizedImageMaxDimension: 2}}");
    world.write(world.home().join("hidden.png"), PNG);
    let files = [("a.txt", PNG), ("fake.png", b"<html>"), ("cut.png", &PNG[..45]), ("big.png", &[0; 100])];
    for (name, content) in files {
        world.write(name, content);
    }
    let names = ["a.txt", "fake.png", "cut.png", "big.png", "../home/hidden.png"];
    assert_each_has(
        &results(&provider, &world, "read_image", names.map(|name| json!({"file_path": name}))),
        &["2x1, scaled down from 4x2", "not a PNG", "damaged", "more than 99 bytes", "hidden from agents"],
    );

    let sdk = world.sdk();
    for (data, cause) in [("AAAA", "not a PNG"), ("data:image/png", "not base64")] {
        let error = sdk.try_call("session/prompt", prompt("hi", data)).unwrap_err();
        assert!(error.code == -32602 && error.message.contains(cause), "{error:?}");
    }
}

#[test]
fn a_rejected_image_becomes_a_note_for_good() {
    let (provider, world) = world();
    world.write("a.png", PNG);
    let refused = || Reply::text("done").after([Fault::message(400, "could not process it")]);
    let sdk = world.sdk();
    sdk.call("session/prompt", prompt(&script("t", [look(), refused()]), BASE64));
    assert_eq!(sdk.wait_turns("s", 1), ["completed"]);
    let shown = |request: &Request| (count(request, BASE64), count(request, "An image was removed"));
    let attempts: Vec<_> = provider.requests().iter().map(|request| shown(request)).collect();
    assert_eq!(attempts, [(1, 0), (2, 0), (1, 1)], "only the new image goes");

    // After a restart, even the image that was once taken is refused, as it would be by another model.
    sdk.kill();
    world.headless(["--session-id", "s", &script("u", [refused()])]).success();
    assert_eq!(shown(&provider.last_request()), (0, 2));
}

#[test]
fn a_refusal_that_no_image_caused_costs_no_image() {
    let (provider, world) = world();
    world.write("a.png", PNG);
    let refused = Reply::text("never").after([Fault::status(400), Fault::status(400), Fault::status(400)]);
    let sdk = world.sdk();
    sdk.call("session/prompt", prompt(&script("t", [look(), refused]), BASE64));
    assert_eq!(sdk.wait_turns("s", 1), ["error"]);
    let attempts: Vec<_> = provider.requests().iter().map(|request| count(request, BASE64)).collect();
    assert_eq!(attempts, [1, 2, 1, 0], "first the new image goes, and then the old one");

    sdk.kill();
    world.run(["resume", "s"]).success();
    let request = provider.last_request();
    assert_eq!((count(&request, BASE64), count(&request, "An image was removed")), (2, 0));
}

#[test]
fn a_lost_file_is_a_note_and_too_many_images_give_up_the_oldest() {
    let (provider, world) = world();
    let sdk = world.sdk();
    let blocks = vec![json!({"type": "image", "data": BASE64}); 20];
    for turn in 1..=6 {
        sdk.call("session/prompt", json!({"sessionId": "s", "contentBlocks": blocks}));
        assert_eq!(sdk.wait_turns("s", turn)[turn - 1], "completed");
    }
    assert_eq!(count(&provider.last_request(), BASE64), 60);

    std::fs::remove_file(&stored(&world)[0]).unwrap();
    sdk.prompt("s", "and now?");
    assert_eq!(sdk.wait_turns("s", 7)[6], "completed");
    assert_eq!(count(&provider.last_request(), "can no longer be read"), 60);
}
