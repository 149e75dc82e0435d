//! A forward proxy for a kubeconfig's `proxy-url`. It connects every tunnel to one fixed server,
//! whatever target the client asks for.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::fixtures::base64;
use crate::pki::Issued;

/// Speaks HTTP CONNECT and SOCKS5, and insists on [`Self::LOGIN`].
#[derive(Clone)]
pub struct ForwardProxy {
    pub address: SocketAddr,
    asked_for: Arc<Mutex<Vec<String>>>,
    server: SocketAddr,
}

impl ForwardProxy {
    pub const LOGIN: &str = "user:p@ss";

    pub async fn to(server: SocketAddr, tls: Option<Issued>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy =
            Self { address: listener.local_addr().unwrap(), asked_for: Arc::default(), server };
        let acceptor = tls.map(|certificate| certificate.acceptor(&[]));
        let serving = proxy.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let proxy = serving.clone();
                let acceptor = acceptor.clone();
                tokio::spawn(async move {
                    match acceptor {
                        Some(acceptor) => proxy.serve(acceptor.accept(socket).await?).await,
                        None => proxy.serve(socket).await,
                    }
                });
            }
        });
        proxy
    }

    /// Its URL with the login, for `HTTPS_PROXY`.
    pub fn url(&self) -> String {
        format!("http://{}@{}", Self::LOGIN.replace('@', "%40"), self.address)
    }

    /// The `host:port` of each tunnel so far.
    pub fn asked_for(&self) -> Vec<String> {
        self.asked_for.lock().clone()
    }

    async fn serve(&self, mut io: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let target = match io.read_u8().await? {
            5 => socks(&mut io).await?,
            _ => connect(&mut io).await?,
        };
        self.asked_for.lock().push(target);
        tokio::io::copy_bidirectional(&mut io, &mut TcpStream::connect(self.server).await?)
            .await
            .map(drop)
    }
}

async fn connect(io: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(io.read_u8().await?.into());
    }
    if !head.contains(&format!("Basic {}", base64(ForwardProxy::LOGIN))) {
        io.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\ncontent-length: 0\r\n\r\n")
            .await?;
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    io.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    Ok(head.split(' ').nth(1).unwrap().into())
}

async fn socks(io: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<String> {
    let _methods = counted(io).await?;
    io.write_all(&[5, 2]).await?;
    io.read_u8().await?;
    let login = format!("{}:{}", counted(io).await?, counted(io).await?);
    io.write_all(&[1, (login != ForwardProxy::LOGIN).into()]).await?;
    if login != ForwardProxy::LOGIN {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    assert_eq!(io.read_u32().await?, 0x0501_0003, "expected CONNECT to a host name");
    let target = format!("{}:{}", counted(io).await?, io.read_u16().await?);
    io.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    Ok(target)
}

async fn counted(io: &mut (impl AsyncRead + Unpin)) -> io::Result<String> {
    let mut bytes = vec![0; io.read_u8().await?.into()];
    io.read_exact(&mut bytes).await?;
    Ok(String::from_utf8_lossy(&bytes).into())
}
