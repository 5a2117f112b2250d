//! The `serve` command. The model cannot leave its thread, so HTTP runs on another and the two meet in a queue.

mod access;
mod args;
mod connection;
mod failure;
mod form;
mod queue;
mod routes;
mod uploads;

use std::net::TcpListener;
use std::pin::pin;
use std::time::Duration;
use std::{io, thread};

use access::Access;
pub use args::ServeArgs;
use axum::Router;
use connection::{Connections, Deadline};
use futures::future::select;
use lanecast::internal::{Wanted, native, upload_of};
use lanecast::{Code, Error, Result};
use tokio::sync::watch;

use crate::{console, host, interrupt};

/// How long clients have to read that the server is ending.
const FAREWELL: Duration = Duration::from_secs(1);

pub async fn run(args: ServeArgs) -> Result<()> {
    let ServeArgs { host, port, max_queue, max_body, client_timeout, .. } = &args;
    let failed = |cause: io::Error| Error::new(Code::Io, format!("cannot listen on port {port} of {host}: {cause}"));
    let listener = TcpListener::bind((host.trim_matches(['[', ']']), *port)).map_err(failed)?;
    let address = listener.local_addr().map_err(failed)?;
    let is_loopback = address.ip().to_canonical().is_loopback();
    let access =
        Access { key: args.key()?, origins: args.allow_origin.clone(), host: is_loopback.then(|| host.clone()) };
    if !is_loopback && access.key.is_none() {
        console::say(&format!("warning: whoever can reach {address} can use the model; set LANECAST_API_KEY"));
    }

    let opened = args.load.with_companions(args.mmproj.open(&args.load.model, Wanted::ALL).await?).await?;
    let service = host::service(opened, &args.load.model, &args.options()).await?;
    let (queue, jobs) = queue::new(usize::from(*max_queue));
    let timeout = Duration::from_secs(u64::from(*client_timeout));
    let name = native::public_name(args.load.model.as_ref());
    let router = access.guard(routes::router(name, queue, *max_body, timeout));
    let interrupted = interrupt::ending()?;
    let (running, ended) = watch::channel(());
    let http = thread::spawn(move || run_http(listener, router, timeout, ended));
    console::say(&format!("listening on http://{address}"));

    let work = jobs.run(async |endpoint, body, file, reply| {
        let call = service.prepare(endpoint, body, file.map(upload_of)).await?;
        reply.begin(call.delivery());
        service.answer(call, |delta| reply.send(delta)).await
    });
    // Dropping the work ends each request with an error.
    drop(select(pin!(interrupted), Box::pin(work)).await);
    drop(running);
    http.join().map_err(|_| Error::new(Code::Internal, "the HTTP thread panicked"))?.map_err(failed)
}

/// Serves until the sender of `ended` is dropped.
fn run_http(listener: TcpListener, router: Router, timeout: Duration, ended: watch::Receiver<()>) -> io::Result<()> {
    let end = || {
        let mut ended = ended.clone();
        async move { _ = ended.changed().await }
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let service = router.into_make_service_with_connect_info::<Deadline>();
        let server = axum::serve(Connections::new(listener, timeout)?, service).with_graceful_shutdown(end());
        let server = tokio::spawn(server.into_future());
        end().await;
        _ = tokio::time::timeout(FAREWELL, server).await;
        Ok(())
    })
}
