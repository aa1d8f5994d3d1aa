//! The handshakes by which a client tells a proxy where to connect.

use std::io::{ErrorKind, Result};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

/// Returns the port that the client asks for.
pub async fn accept(socket: &mut TcpStream) -> Result<u16> {
    let mut first = [0];
    socket.peek(&mut first).await?;
    let port = match first {
        [5] => accept_socks(socket).await?,
        [b'C'] => accept_connect(socket).await?,
        _ => peek_absolute_form(socket).await?,
    };
    port.ok_or(ErrorKind::PermissionDenied.into())
}

fn authorized_port(head: &str) -> Option<u16> {
    let target = head.split(' ').nth(1)?.trim_start_matches("http://");
    let port = target.split('/').next()?.rsplit(':').next()?.parse().ok();
    port.filter(|_| head.contains(&format!(": Basic {}\r\n", crate::base64("user:secret"))))
}

async fn accept_connect(socket: &mut TcpStream) -> Result<Option<u16>> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(socket.read_u8().await?.into());
    }
    let port = authorized_port(&head);
    socket.write_all(if port.is_some() { b"HTTP/1.1 200 OK\r\n\r\n" } else { b"HTTP/1.1 407 No\r\n\r\n" }).await?;
    Ok(port)
}

/// A plain request names its server in its first line, and is passed on as it is.
async fn peek_absolute_form(socket: &mut TcpStream) -> Result<Option<u16>> {
    let mut head = [0; 4096];
    let length = socket.peek(&mut head).await?;
    Ok(authorized_port(&String::from_utf8_lossy(&head[..length])))
}

async fn accept_socks(socket: &mut TcpStream) -> Result<Option<u16>> {
    const PASSWORD_METHOD: u8 = 2;
    socket.read_u8().await?;
    let wants_password = counted(socket).await?.contains(&PASSWORD_METHOD);
    socket.write_all(&[5, if wants_password { PASSWORD_METHOD } else { 0 }]).await?;
    if wants_password {
        socket.read_u8().await?;
        if counted(socket).await? != b"user" || counted(socket).await? != b"secret" {
            return Ok(None);
        }
        socket.write_all(&[1, 0]).await?;
    }
    match socket.read_u32().await?.to_be_bytes() {
        [5, 1, 0, 1] => drop(socket.read_u32().await?),
        [5, 1, 0, 3] => drop(counted(socket).await?),
        _ => return Ok(None),
    }
    let port = socket.read_u16().await?;
    socket.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    Ok(Some(port))
}

async fn counted(socket: &mut TcpStream) -> Result<Vec<u8>> {
    let mut bytes = vec![0; socket.read_u8().await?.into()];
    socket.read_exact(&mut bytes).await?;
    Ok(bytes)
}
