//! One gRPC call over HTTP/2, from its headers to its trailers.

use std::future::{pending, poll_fn};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use ring::digest::{SHA256, digest};
use tokio::select;
use tokio::time::{Instant, sleep, sleep_until};

use crate::exchange::{Exchange, Outgoing, Role};
use crate::http2::connection::Peer;
use crate::http2::reader::{PROGRESS_BYTES, Reader};
use crate::http2::status::{self, Status, parse_timeout};
use crate::hub::{Hub, now_ns};
use crate::ledger::Resource;

/// A longer timeout is as good as none, and would overflow a clock.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(1 << 30);

static OK: LazyLock<Arc<Status>> = LazyLock::new(|| Status::new(0, ""));

pub async fn serve(
    hub: Arc<Hub>,
    peer: Arc<Peer>,
    request: Request<RecvStream>,
    respond: SendResponse<Outgoing>,
) {
    let (head, stream) = request.into_parts();
    let mut output = Output { respond, stream: None, has_ended: false };
    let (method, timeout) = match route(&hub, &head) {
        Ok(found) => found,
        Err((http, status)) => return output.end(http, &status),
    };
    drop(head.uri); // It would keep the connection's whole read buffer.
    let began_ns = now_ns();
    let deadline_ns = timeout.map_or(i64::MAX, |timeout| began_ns + timeout.as_nanos() as i64);
    let is_health = hub.rules.methods[method].is_health;
    let token = token_digest(&head.headers);
    let verdict = hub.check_token(method, &token);
    let caller = *verdict.as_ref().unwrap_or(&0);
    let account = match hub.shares.read().get(&caller) {
        _ if is_health => peer.health_account.clone(),
        Some(share) => peer.account.with_caller(share.clone()),
        None => peer.account.clone(),
    };
    let exchange =
        Exchange::new(hub.clone(), peer, account, method, caller, head.headers, deadline_ns);

    let status = select! {
        biased;
        status = converse(&exchange, verdict.map(|_| token), stream, &mut output) => status,
        () = sleep_for(timeout) => Status::new(status::DEADLINE_EXCEEDED, "Deadline Exceeded"),
    };
    let is_behind = exchange.state.lock().count(Role::Reply) > 0;
    match &mut output.stream {
        // Trailers would wait behind replies that the caller does not take.
        Some(stream) if is_behind => stream.send_reset(match status.code {
            status::RESOURCE_EXHAUSTED => Reason::ENHANCE_YOUR_CALM,
            _ => Reason::CANCEL,
        }),
        _ => output.end(StatusCode::OK, &status),
    }
    exchange.leave();

    let is_traced = |name: &String| name.is_empty() || exchange.headers.contains_key(name);
    if !is_health && hub.rules.traced.as_ref().is_some_and(is_traced) {
        hub.trace(|| {
            let (path, headers) = (exchange.method().path.clone(), exchange.text_headers());
            (path, headers, began_ns, now_ns(), status.code, status.message.clone())
        });
    }
}

/// The method and the timeout, or why this is no call that we serve.
fn route(
    hub: &Hub,
    head: &http::request::Parts,
) -> Result<(usize, Option<Duration>), (StatusCode, Arc<Status>)> {
    let not_grpc = |http, why| (http, Status::new(status::INTERNAL, why));
    let content_type = head.headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
    let subtype = content_type.and_then(|value| value.strip_prefix(b"application/grpc"));
    if !matches!(subtype, Some([] | [b'+' | b';', ..])) {
        let why = "this is a gRPC server; content-type must be application/grpc";
        return Err(not_grpc(StatusCode::UNSUPPORTED_MEDIA_TYPE, why));
    }
    if head.method != http::Method::POST {
        return Err(not_grpc(StatusCode::METHOD_NOT_ALLOWED, "a gRPC call must be a POST"));
    }
    let method = hub.rules.methods.iter().position(|method| method.path == head.uri.path());
    let unknown = || (StatusCode::OK, Status::new(status::UNIMPLEMENTED, "Method not found!"));
    let malformed = || not_grpc(StatusCode::OK, "grpc-timeout is malformed");
    let timeout = head.headers.get("grpc-timeout");
    let timeout = timeout.map(|value| parse_timeout(value).ok_or_else(malformed)).transpose()?;
    Ok((method.ok_or_else(unknown)?, timeout.filter(|timeout| *timeout < LONGEST_TIMEOUT)))
}

/// Admits the call, then reads and writes until there is a status to end it with.
async fn converse(
    exchange: &Arc<Exchange>,
    token: Result<Vec<u8>, Arc<Status>>,
    stream: RecvStream,
    output: &mut Output,
) -> Arc<Status> {
    let (hub, method) = (&exchange.hub, exchange.method());
    let token = match token {
        Ok(accepted) => accepted,
        Err(status) => return status,
    };
    if let Some(refusal) = hub.closed.borrow().as_ref().filter(|_| !method.is_health) {
        return exchange.refuse(refusal);
    }
    let mut reader = Reader::new(exchange.clone(), stream);
    if !method.reads_stream {
        match reader.only_message().await {
            Ok(message) => hub.submit(message),
            Err(status) => return status,
        }
        drop(reader);
        return write(exchange, output, &AtomicBool::new(true)).await;
    }

    // A stream that is not being read can have a window of bytes waiting.
    let (resource, amount, refusal) = match method.is_lookup {
        true => (Resource::Streams, 1, "streams"),
        false => (Resource::Bytes, hub.rules.window_bytes as usize, "bytes"),
    };
    let Some(_slot) = exchange.account.charge(resource, amount) else {
        return exchange.refuse(refusal);
    };
    let is_all_read = AtomicBool::new(false);
    let read = async {
        if let Err(status) = read_stream(exchange, &mut reader, &token).await {
            exchange.fail(status);
        }
        is_all_read.store(true, Relaxed);
        exchange.wake_writer.notify_one();
        pending().await
    };
    select! {
        biased;
        status = Box::pin(read) => status,
        status = write(exchange, output, &is_all_read) => status,
    }
}

async fn read_stream(
    exchange: &Exchange,
    reader: &mut Reader,
    token: &[u8],
) -> Result<(), Arc<Status>> {
    let hub = &exchange.hub;
    let mut closed = hub.closed.subscribe();
    let ending = async {
        let refusal = select! {
            Ok(name) = closed.wait_for(Option::is_some) => name.clone().unwrap_or_default(),
            () = sleep_for(hub.rules.age_s.map(Duration::from_secs_f64)) => "age".into(),
        };
        exchange.refuse(&refusal)
    };
    tokio::pin!(ending);
    while exchange.state.lock().failure.is_none() {
        select! {
            biased;
            status = &mut ending => return Err(status),
            has_more = async {
                if !exchange.may_read() {
                    reader.read_ahead().await;
                }
                reader.has_more().await
            } => {
                if !has_more? {
                    break;
                }
                // It may have been revoked since, or given to another caller.
                if hub.check_token(exchange.method, token)? != exchange.caller {
                    return Err(exchange.refuse("unknown_token"));
                }
                hub.submit(reader.next_message().await?);
            }
            () = exchange.wake_reader.notified() => {}
        }
    }
    Ok(())
}

/// Hands replies to HTTP/2 until all that was read has been answered and written.
async fn write(exchange: &Exchange, output: &mut Output, is_all_read: &AtomicBool) -> Arc<Status> {
    let (hub, method) = (&exchange.hub, exchange.method());
    let bundle_bytes = if method.is_lookup { hub.rules.bundle_bytes } else { 0 };
    let mut stall: Option<(Instant, usize)> = None; // Unless this many bytes are written by then.
    loop {
        let (outgoing, unparked, unsent, is_done) = {
            let mut state = exchange.state.lock();
            let has_room = !state.parked.is_empty() && exchange.may_answer(&state);
            let unparked = if has_room { std::mem::take(&mut state.parked) } else { Vec::new() };
            let unsent = state.count(Role::Reply);
            let is_idle = unsent + state.count(Role::Read) + state.count(Role::Split) == 0;
            let outgoing = Outgoing::take(&mut state.outbox, bundle_bytes);
            (outgoing, unparked, unsent, is_idle && is_all_read.load(Relaxed))
        };
        unparked.into_iter().for_each(|message| hub.submit(message));
        if let Some(outgoing) = outgoing {
            output.send(outgoing);
            if !method.writes_stream {
                output.end(StatusCode::OK, &OK);
            }
            continue;
        }
        if is_done {
            return match exchange.state.lock().failure.clone() {
                Some(status) => status,
                None if method.writes_stream || output.has_ended => OK.clone(),
                None => Status::new(status::INTERNAL, "the server dropped this call"),
            };
        }
        let written = exchange.written_bytes.load(Relaxed);
        stall = match stall {
            _ if unsent == 0 || output.stream.is_none() => None,
            Some((at, goal)) if written < goal && Instant::now() >= at => {
                return exchange.refuse("stall");
            }
            Some((at, goal)) if written < goal => Some((at, goal)),
            _ => Some((Instant::now() + hub.stall(), written + PROGRESS_BYTES)),
        };
        select! {
            biased;
            () = exchange.wake_writer.notified() => {}
            () = output.reset() => return Status::new(status::CANCELLED, "the caller has gone"),
            () = async { sleep_until(stall.expect("checked").0).await }, if stall.is_some() => {}
        }
    }
}

/// The SHA-256 of the bearer token, or nothing.
fn token_digest(headers: &HeaderMap) -> Vec<u8> {
    let text = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match text.and_then(|text| text.split_once(' ')) {
        Some((scheme, token))
            if scheme.eq_ignore_ascii_case("bearer") && !token.trim().is_empty() =>
        {
            digest(&SHA256, token.trim().as_bytes()).as_ref().to_vec()
        }
        _ => Vec::new(),
    }
}

pub async fn sleep_for(duration: Option<Duration>) {
    match duration {
        Some(duration) => sleep(duration).await,
        None => pending().await,
    }
}

/// The response. Sending fails only after a reset, which `reset` reports.
struct Output {
    respond: SendResponse<Outgoing>,
    stream: Option<SendStream<Outgoing>>,
    has_ended: bool,
}

impl Output {
    fn send(&mut self, outgoing: Outgoing) {
        if self.stream.is_none() {
            self.stream = self.respond.send_response(Self::head(HeaderMap::new()), false).ok();
        }
        if let Some(stream) = &mut self.stream {
            let _ = stream.send_data(outgoing, false);
        }
    }

    fn end(&mut self, http: StatusCode, status: &Status) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        if let Some(stream) = &mut self.stream {
            let _ = stream.send_trailers(status.trailers.clone());
        } else {
            let mut head = Self::head(status.trailers.clone());
            *head.status_mut() = http;
            let _ = self.respond.send_response(head, true);
        }
    }

    async fn reset(&mut self) {
        let _ = poll_fn(|context| match &mut self.stream {
            Some(stream) => stream.poll_reset(context),
            None => self.respond.poll_reset(context),
        })
        .await;
    }

    fn head(mut headers: HeaderMap) -> Response<()> {
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert("grpc-accept-encoding", HeaderValue::from_static("identity,deflate,gzip"));
        let mut response = Response::new(());
        *response.headers_mut() = headers;
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bearer_token_has_a_digest() {
        let digest_of = |text| {
            token_digest(&HeaderMap::from_iter([(
                header::AUTHORIZATION,
                HeaderValue::from_static(text),
            )]))
        };
        assert_eq!(digest_of("Bearer abc")[..4], [0xba, 0x78, 0x16, 0xbf]);
        assert_eq!(digest_of("bEARER  abc"), digest_of("Bearer abc"));
        for none in ["Basic abc", "Bearer", "Bearer  ", "abc"] {
            assert!(digest_of(none).is_empty(), "{none}");
        }
    }
}
