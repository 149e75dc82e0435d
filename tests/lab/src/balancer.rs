//! A round-robin TCP balancer with no health check. It skips a server that refuses the connection.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};

pub struct Balancer {
    pub address: SocketAddr,
    servers: Arc<Mutex<Vec<SocketAddr>>>,
}

pub async fn balance(servers: Vec<SocketAddr>) -> SocketAddr {
    Balancer::before(servers).await.address
}

impl Balancer {
    pub async fn before(servers: Vec<SocketAddr>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let this =
            Self { address: listener.local_addr().unwrap(), servers: Arc::new(servers.into()) };
        let servers = this.servers.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let mut servers = servers.lock();
                tokio::spawn(carry(socket, servers.clone()));
                servers.rotate_left(1);
            }
        });
        this
    }

    /// Open connections stay where they are.
    pub fn set_servers(&self, servers: &[SocketAddr]) {
        *self.servers.lock() = servers.into();
    }
}

async fn carry(mut near: TcpStream, servers: Vec<SocketAddr>) {
    for server in servers {
        if let Ok(mut far) = TcpStream::connect(server).await {
            let _ = near.set_nodelay(true).and(far.set_nodelay(true));
            let _ = tokio::io::copy_bidirectional(&mut near, &mut far).await;
            return;
        }
    }
}
