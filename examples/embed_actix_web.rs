//! Embeds troupe in an actix-web server. Each request gets an agent, and one of the host's own actors
//! hears every log event.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use actix::{Actor, Context, Handler};
use actix_web::error::ErrorBadGateway;
use actix_web::{App, HttpServer, web};
use tokio::sync::watch;
use troupe::messages::records::TurnEnd;
use troupe::testing::{self, Reply, ScriptedModel};
use troupe::{SessionEvent, Troupe};

async fn ask(troupe: web::Data<Troupe>, question: String) -> actix_web::Result<String> {
    let agent = troupe.agent().create().await.map_err(ErrorBadGateway)?;
    agent.ask(question).await.map_err(ErrorBadGateway)
}

/// An ordinary actor in the host's system, which counts finished turns.
struct Meter(watch::Sender<u32>);

impl Actor for Meter {
    type Context = Context<Self>;
}

impl Handler<SessionEvent> for Meter {
    type Result = ();

    fn handle(&mut self, logged: SessionEvent, _: &mut Context<Self>) {
        if logged.event.is::<TurnEnd>() {
            self.0.send_modify(|turns| *turns += 1);
        }
    }
}

fn main() -> anyhow::Result<()> {
    actix::System::new().block_on(async {
        let model = ScriptedModel::from_fn(|request| Reply::say(request.history[0].message.text().to_uppercase()));
        let scratch = tempfile::tempdir()?;
        let troupe = testing::builder(scratch.path(), model).start().await?;

        let (count, mut turns) = watch::channel(0);
        actix::spawn(troupe.events().forward(Meter(count).start().recipient()));

        let data = web::Data::new(troupe.clone());
        let server = HttpServer::new(move || App::new().app_data(data.clone()).route("/ask", web::post().to(ask)));
        let server = server.workers(2).bind(("127.0.0.1", 0))?;
        let address = server.addrs()[0];
        let server = server.run();
        let handle = server.handle();
        actix::spawn(server);

        let response = web::block(move || post(address, "hello")).await??;
        println!("{response}");
        assert!(response.starts_with("HTTP/1.1 200") && response.ends_with("HELLO"));
        turns.wait_for(|turns| *turns == 1).await?;

        handle.stop(true).await;
        troupe.shutdown().await;
        Ok(())
    })
}

/// Stands in for a client such as curl.
fn post(address: SocketAddr, body: &str) -> std::io::Result<String> {
    let mut socket = TcpStream::connect(address)?;
    let length = body.len();
    write!(
        socket,
        "POST /ask HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
    )?;
    let mut response = String::new();
    socket.read_to_string(&mut response)?;
    Ok(response)
}
