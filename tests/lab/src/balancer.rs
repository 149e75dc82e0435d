//! A round-robin TCP balancer with no health check. It skips a server that refuses the connection.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};

pub async fn balance(servers: Vec<SocketAddr>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let mut servers = servers;
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(carry(socket, servers.clone()));
            servers.rotate_left(1);
        }
    });
    address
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
