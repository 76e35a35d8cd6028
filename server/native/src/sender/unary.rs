//! One request in a call of its own, and how any call's reply is read.

use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bytes::Bytes;
use h2::{Reason, RecvStream};
use http::{HeaderMap, Response};

use super::Failure;
use super::links::Links;
use super::pieces::Pieces;

impl From<h2::Error> for Failure {
    fn from(_: h2::Error) -> Self {
        Self::UNAVAILABLE
    }
}

pub async fn ask(links: &Rc<Links>, request: Bytes) -> Result<Pieces, Failure> {
    let response = loop {
        let (response, mut sending) = links.call().await?;
        let _ = sending.send_data(request.clone(), true); // The response has the cause.
        match response.await {
            // The connection was ending, and the server never saw the call.
            Err(error) if error.is_go_away() && error.reason() == Some(Reason::NO_ERROR) => {}
            response => break response?,
        }
    };
    let mut reply = None;
    read(response, |message| {
        reply = Some(message);
        Ok(())
    })
    .await?;
    reply.ok_or(Failure::INTERNAL)
}

/// Gives `receive` each message of a call, and returns the call's status.
pub async fn read(
    response: Response<RecvStream>,
    mut receive: impl FnMut(Pieces) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let (head, mut body) = response.into_parts();
    if !head.status.is_success() {
        return Err(Failure::UNAVAILABLE); // A proxy's own answer.
    }
    let mut pieces = Pieces::default();
    while let Some(piece) = body.data().await.transpose()? {
        body.flow_control().release_capacity(piece.len())?;
        pieces.push(piece);
        while let Some(message) = pieces.message() {
            receive(message)?;
        }
    }
    status(&body.trailers().await?.unwrap_or(head.headers))
}

fn status(trailers: &HeaderMap) -> Result<(), Failure> {
    let text = |name| trailers.get(name).and_then(|value| value.to_str().ok());
    match text("grpc-status").and_then(|code| code.parse().ok()).ok_or(Failure::INTERNAL)? {
        0 => Ok(()),
        code => {
            let details = text("grpc-status-details-bin").unwrap_or_default().trim_end_matches('=');
            Err(Failure::Call(code, STANDARD_NO_PAD.decode(details).unwrap_or_default()))
        }
    }
}
