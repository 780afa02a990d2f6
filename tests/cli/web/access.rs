//! Who gets in.

use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use serde_json::json;
use troupe_lab::{Process, Reply, Signal, script};

use super::client::Server;
use crate::world;

#[test]
fn every_route_but_health_needs_the_token() -> Result<()> {
    let (_provider, world) = world();
    let server = Server::start(&world)?;
    assert!(server.address.starts_with("127.0.0.1:"));
    assert_eq!(server.raw("GET /health", &[], "")?.status, 200);
    let gets =
        ["/", "/?token=", "/?token=wrong", "/assets/main.js", "/metrics", "/api/watch", "/health/../api/asks", "/x"];
    let others = ["POST /api/sessions", "POST /api/asks/1", "PUT /api/keys/openai"].map(String::from);
    for target in gets.map(|path| format!("GET {path}")).iter().chain(&others) {
        for headers in [&[][..], &[("authorization", "Bearer ")], &[("authorization", "Bearer wrong")]] {
            assert_eq!(server.raw(target, headers, "")?.status, 401, "{target} {headers:?}");
        }
    }
    assert_eq!(server.request("GET /metrics", &[], "")?.status, 200);
    Ok(())
}

#[test]
fn a_foreign_host_or_origin_is_refused_even_with_the_token() -> Result<()> {
    let (_provider, mut world) = world();
    world.patch("- {id: webserver, config: {trustedHosts: [Proxy.example]}}");
    let server = Server::start(&world)?;
    let foreign = [
        ("host", "evil.example"),
        ("host", "localhost.evil.example"),
        ("origin", "http://evil.example"),
        ("origin", "http://127.0.0.1:1"),
        ("origin", "null"),
    ];
    for header in foreign {
        assert_eq!(server.request("POST /api/sessions", &[header], "{}")?.status, 403, "{header:?}");
        assert_eq!(server.request("GET /api/watch", &[header], "")?.status, 403, "{header:?}");
    }
    let origin = format!("http://{}", server.address);
    for header in [("origin", &*origin), ("host", "localhost:9"), ("host", "proxy.example")] {
        assert_eq!(server.request("GET /api/sessions", &[header], "")?.status, 200, "{header:?}");
    }
    assert_eq!(server.get("/api/sessions")?["sessions"], json!([]));
    Ok(())
}

#[test]
fn the_cookie_that_other_ports_are_sent_too_does_not_open_the_api() -> Result<()> {
    let (_provider, world) = world();
    let server = Server::start(&world)?;
    let swapped = server.raw(&format!("GET /?token={}", server.token), &[], "")?;
    let (set, policy) = (swapped.header("set-cookie").to_owned(), swapped.header("content-security-policy"));
    assert!(set.ends_with("HttpOnly; SameSite=Strict") && !set.contains(&server.token), "{set}");
    assert!(policy.starts_with("default-src 'none'; script-src 'self';") && !policy.contains("unsafe"), "{policy}");
    let (page, cookie) = (swapped.text()?, ("cookie", set.split(';').next().context("no cookie")?));
    let key = page.split(r#""page-key" content=""#).nth(1).and_then(|rest| rest.split('"').next()).context("no key")?;

    let again = server.raw("GET /", &[cookie], "")?;
    assert_eq!(again.status, 200);
    assert!(!again.text()?.contains(key));
    assert_eq!(server.raw("GET /api/asks", &[cookie], "")?.status, 401);
    assert_eq!(server.raw("GET /api/asks", &[("x-troupe-page", key)], "")?.status, 401);
    assert_eq!(server.raw("GET /api/asks", &[cookie, ("x-troupe-page", key)], "")?.status, 200);
    Ok(())
}

#[test]
fn a_body_over_the_limit_is_refused() -> Result<()> {
    let (_provider, mut world) = world();
    world.patch("- {id: webserver, config: {maxBodyBytes: 100}}");
    let server = Server::start(&world)?;
    let padded = |bytes| format!("{:bytes$}", "{}");
    assert_eq!(server.request("POST /api/sessions", &[], &padded(100))?.status, 200);
    assert_eq!(server.request("POST /api/sessions", &[], &padded(101))?.status, 413);
    Ok(())
}

#[test]
fn an_agent_cannot_get_the_token() -> Result<()> {
    let (provider, world) = world();
    let server = Server::start(&world)?;
    let (file, pid) = (world.home().join("web/token"), server.process.id());
    assert_eq!(world.read(&file).trim(), server.token);
    let look = format!("cat {}; env; cat /proc/{pid}/cmdline /proc/{pid}/environ; echo looked", file.display());
    let session =
        server.prompt(&script("look", [Reply::bash(&look), Reply::call("read", json!({"file_path": file}))]))?;
    server.through_turn(&session, 1)?;
    let results = provider.request("look", 2).results().concat();
    assert!(results.contains("looked") && !results.contains(&server.token), "{results}");
    Ok(())
}

#[test]
fn the_browser_is_given_a_private_file_and_not_the_token() -> Result<()> {
    let (_provider, mut world) = world();
    for name in ["xdg-open", "open"] {
        let opener = world.write(name, "#!/bin/sh\necho \"$@\" > opened\n");
        std::fs::set_permissions(opener, PermissionsExt::from_mode(0o755))?;
    }
    let workspace = world.workspace();
    world.set_env("PATH", workspace);
    let process = Process::spawn(world.profile("web").args(["--port", "0"]));
    let (line, file) = (process.wait_stdout("\n"), world.home().join("web/open.html"));
    assert_eq!(world.wait_file("opened").trim(), file.to_string_lossy());
    assert!(world.read(&file).contains(line.trim().trim_start_matches("troupe web: ")));
    assert_eq!(file.metadata()?.permissions().mode() & 0o777, 0o600);
    Ok(())
}

#[test]
fn a_taken_port_is_named_and_a_signal_ends_open_streams() -> Result<()> {
    let (_provider, world) = world();
    let server = Server::start(&world)?;
    let port = server.address.rsplit(':').next().context("no port")?;
    let refusal = world.run(["web", "--no-open", "--port", port]).exits(1).stderr;
    assert!(refusal.contains(&server.address) && refusal.contains("--port"), "{refusal}");
    let _open = server.stream("/api/watch")?;
    server.process.signal(Signal::TERM);
    server.process.wait().exits(143);
    Ok(())
}
