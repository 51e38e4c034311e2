use std::path::PathBuf;

use crate::program;
use crate::scratch::Scratch;

/// PEM files: a new certificate authority, and a certificate from it for `localhost` and `127.0.0.1`.
#[derive(Debug)]
pub(crate) struct Certificates {
    pub(crate) ca: PathBuf,
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
}

impl Certificates {
    pub(crate) fn create(scratch: &Scratch) -> Self {
        let openssl = |arguments: &str| {
            program::run(
                scratch.command(program::find("openssl", "openssl")).args(arguments.split(' ')),
            );
        };
        let new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        scratch.write(
            "server.ext",
            "subjectAltName=DNS:localhost,IP:127.0.0.1\nextendedKeyUsage=serverAuth\n",
        );
        openssl(&format!(
            "req -x509 {new_key} -days 30 -subj /CN=postroad-test-ca -keyout ca.key -out ca.pem"
        ));
        openssl(&format!("req {new_key} -subj /CN=localhost -keyout server.key -out server.csr"));
        openssl(
            "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile server.ext -out server.pem",
        );
        let [ca, certificate, key] =
            ["ca.pem", "server.pem", "server.key"].map(|name| scratch.path().join(name));
        Self { ca, certificate, key }
    }
}
