//! Serves a folder over plain HTTP, as a chart repository or Flux's source-controller would.

use http::{Request, Response};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use lab::Folder;
use tokio::net::TcpListener;

pub struct Files {
    pub folder: Folder,
    pub url: String,
}

impl Files {
    pub async fn serve() -> Self {
        let folder = Folder::new();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let root = folder.path().to_owned();
        let service = service_fn(move |request: Request<_>| {
            let content = std::fs::read(root.join(request.uri().path().trim_start_matches('/')));
            let reply = Response::builder().status(if content.is_ok() { 200 } else { 404 });
            std::future::ready(
                reply.body(http_body_util::Full::new(bytes::Bytes::from(
                    content.unwrap_or_default(),
                ))),
            )
        });
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let server = hyper::server::conn::http1::Builder::new();
                tokio::spawn(server.serve_connection(TokioIo::new(socket), service.clone()));
            }
        });
        Self { folder, url }
    }
}
