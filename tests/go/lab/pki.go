package lab

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

type Authority struct {
	PEM         []byte
	t           testing.TB
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

// Issued is a certificate and its key, as PEM.
type Issued struct{ Certificate, Key []byte }

func NewAuthority(t testing.TB) *Authority {
	key, _ := newKey(t)
	certificate, err := cert.NewSelfSignedCACert(cert.Config{CommonName: "lab"}, key)
	require.NoError(t, err)
	return &Authority{PEM: encode(certificate.Raw), t: t, certificate: certificate, key: key}
}

// Server issues a serving certificate for loopback.
func (a *Authority) Server() Issued {
	return a.issue(&x509.Certificate{
		Subject:     pkix.Name{CommonName: "server"},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	})
}

// Admin issues a client certificate for a user who is allowed everything.
func (a *Authority) Admin(user string) Issued {
	return a.issue(&x509.Certificate{
		Subject:     pkix.Name{CommonName: user, Organization: []string{"system:masters"}},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
}

func (a *Authority) issue(template *x509.Certificate) Issued {
	template.NotBefore = time.Now().Add(-time.Hour)
	template.NotAfter = time.Now().AddDate(1, 0, 0)
	key, keyPEM := newKey(a.t)
	der, err := x509.CreateCertificate(rand.Reader, template, a.certificate, key.Public(), a.key)
	require.NoError(a.t, err)
	return Issued{Certificate: encode(der), Key: keyPEM}
}

func newKey(t testing.TB) (*ecdsa.PrivateKey, []byte) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	require.NoError(t, err)
	return key, keyPEM
}

func encode(certificate []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: cert.CertificateBlockType, Bytes: certificate})
}
