package tests

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"net/url"
	"slices"
	"sync"
	"testing"
	"time"
)

// serverName is a Service's short name.
const serverName = "api.team-a"

// draft is a certificate that is yet to be signed.
type draft struct {
	x509.Certificate
	key crypto.Signer
	// signsWith is the algorithm of the certificates that this one issues.
	signsWith x509.SignatureAlgorithm
	// rewrite changes the signed fields in ways that Go's own writer refuses.
	rewrite func(fields []asn1.RawValue) []asn1.RawValue
}

// trait is one way in which a company's certificates differ from kubeadm's.
type trait struct {
	name  string
	apply func(*draft)
	// isTolerated is set if webpki does not look at it in some place where Go does.
	isTolerated bool
}

var (
	rsa1024 = sync.OnceValue(func() crypto.Signer { return must(rsa.GenerateKey(rand.Reader, 1024)) })
	rsa2048 = sync.OnceValue(func() crypto.Signer { return must(rsa.GenerateKey(rand.Reader, 2048)) })

	anyPurpose     = trait{name: "anyExtendedKeyUsage", apply: purpose(x509.ExtKeyUsageAny)}
	shortWildcard  = trait{name: "a short wildcard", apply: func(d *draft) { d.DNSNames = []string{"*.team-a"} }}
	criticalPolicy = trait{name: "critical policies", apply: extension(true, "\x30\x08\x30\x06\x06\x04\x55\x1d\x20\x00", 2, 5, 29, 32)}
)

var traits = []trait{
	{name: "nothing unusual", apply: func(*draft) {}},
	anyPurpose,
	shortWildcard,
	criticalPolicy,
	{name: "a critical inhibitAnyPolicy", apply: extension(true, "\x02\x01\x00", 2, 5, 29, 54)},
	{name: "an unknown extension", apply: extension(false, "\x05\x00", 1, 2, 3, 4)},
	{name: "an unknown critical extension", apply: extension(true, "\x05\x00", 1, 2, 3, 4), isTolerated: true},
	{name: "only clientAuth", apply: purpose(x509.ExtKeyUsageClientAuth), isTolerated: true},
	{name: "an empty extendedKeyUsage", apply: extension(false, "\x30\x00", 2, 5, 29, 37)},
	{name: "an end in the past", apply: func(d *draft) { d.NotAfter = time.Now().Add(-time.Minute) }, isTolerated: true},
	{name: "a start in the future", apply: func(d *draft) { d.NotBefore = time.Now().Add(time.Hour) }, isTolerated: true},
	{name: "the CA flag turned over", apply: func(d *draft) { d.IsCA = !d.IsCA }, isTolerated: true},
	{name: "no basicConstraints", apply: func(d *draft) { d.BasicConstraintsValid = false }, isTolerated: true},
	{name: "no keyCertSign", apply: func(d *draft) { d.KeyUsage = x509.KeyUsageDigitalSignature }, isTolerated: true},
	{name: "a pathlen of 0", apply: func(d *draft) { d.MaxPathLenZero = d.IsCA }, isTolerated: true},
	{name: "RSA-1024", apply: func(d *draft) { d.key = rsa1024() }},
	{name: "RSA-2048", apply: func(d *draft) { d.key = rsa2048() }},
	{name: "RSA-PSS", apply: func(d *draft) { d.key, d.signsWith = rsa2048(), x509.SHA256WithRSAPSS }},
	{name: "SHA-1", apply: func(d *draft) { d.signsWith = x509.ECDSAWithSHA1 }},
	{name: "P-224", apply: func(d *draft) { d.key = ecdsaKey(elliptic.P224()) }},
	{name: "P-521", apply: func(d *draft) { d.key = ecdsaKey(elliptic.P521()) }},
	{name: "Ed25519", apply: func(d *draft) { _, d.key, _ = ed25519.GenerateKey(rand.Reader) }},
	{name: "another name", apply: func(d *draft) { d.DNSNames = []string{"other.team-a", "*.api.team-a"} }},
	{name: "its name in capitals", apply: func(d *draft) { d.DNSNames = []string{"API.Team-A"} }},
	{name: "a malformed name too", apply: func(d *draft) { d.DNSNames = []string{"not a name", serverName} }},
	{name: "only a common name", apply: func(d *draft) { d.DNSNames = nil }},
	{name: "constraints that permit the name", apply: func(d *draft) { d.PermittedDNSDomains = ifCA(d, "team-a") }},
	{name: "constraints that forbid the name", apply: func(d *draft) { d.ExcludedDNSDomains = ifCA(d, "team-a") }},
	{name: "constraints on URIs", apply: func(d *draft) { d.PermittedURIDomains = ifCA(d, "team-a.test") }},
	{name: "X.509 v1", apply: rewritten(func(fields []asn1.RawValue) []asn1.RawValue { return fields[1:7] })},
	{name: "a negative serial number", isTolerated: true, apply: rewritten(func(fields []asn1.RawValue) []asn1.RawValue {
		fields[1] = asn1.RawValue{Tag: asn1.TagInteger, Bytes: []byte{0x81}}
		return fields
	})},
	{name: "a unique identifier", apply: rewritten(func(fields []asn1.RawValue) []asn1.RawValue {
		return slices.Insert(fields, 7, asn1.RawValue{Class: asn1.ClassContextSpecific, Tag: 2, Bytes: []byte{0, 1}})
	})},
}

// chainCases puts each trait in each place. It then pairs each with the traits that only Go's
// rules allow, since those must not open the way for a chain that Go refuses.
func chainCases(t *testing.T) (cases []matrixCase) {
	places := []string{"the root", "the intermediate", "the leaf"}
	seconds := []*trait{nil, &anyPurpose, &shortWildcard}
	for _, trait := range traits {
		for place, where := range places {
			for _, second := range seconds {
				chain := newChain(1)
				trait.apply(chain[place])
				name := trait.name + " in " + where
				if second != nil {
					second.apply(chain[2])
					name += ", and " + second.name
				}
				cases = append(cases, chainCase(t, name, chain, 0, trait.isTolerated && second == nil))
			}
		}

		chain := newChain(1)
		trait.apply(chain[2])
		cases = append(cases,
			chainCase(t, trait.name+" in a leaf that is given as the CA", chain, 2, trait.isTolerated),
			chainCase(t, trait.name+" with no verification", chain, -1, trait.name == "a negative serial number"))
		cases[len(cases)-1].isChain = false
		criticalPolicy.apply(chain[2])
		if trait.name != criticalPolicy.name {
			cases = append(cases, chainCase(t, trait.name+" and critical policies in a leaf that is given as the CA", chain, 2, false))
		}
	}
	return append(cases,
		chainCase(t, "six intermediates", newChain(6), 0, false),
		chainCase(t, "seven intermediates", newChain(7), 0, false),
		chainCase(t, "an intermediate that is given as the CA", newChain(2), 1, false))
}

func handshakeCases(t *testing.T) (cases []matrixCase) {
	for name, change := range map[string]func(*tls.Config){
		"TLS 1.1": func(c *tls.Config) { c.MinVersion, c.MaxVersion = tls.VersionTLS11, tls.VersionTLS11 },
		"TLS 1.2": func(c *tls.Config) { c.MaxVersion = tls.VersionTLS12 },
		"only CBC": func(c *tls.Config) {
			c.MaxVersion, c.CipherSuites = tls.VersionTLS12, []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA}
		},
		"only P-384":                    func(c *tls.Config) { c.CurvePreferences = []tls.CurveID{tls.CurveP384} },
		"only P-521":                    func(c *tls.Config) { c.CurvePreferences = []tls.CurveID{tls.CurveP521} },
		"a required client certificate": func(c *tls.Config) { c.ClientAuth = tls.RequireAnyClientCert },
	} {
		for _, trait := range traits {
			if !slices.Contains([]string{"nothing unusual", "X.509 v1", "RSA-1024"}, trait.name) {
				continue
			}
			chain := newChain(0)
			trait.apply(chain[1])
			config := serving(sign(chain), chain)
			change(config)
			server := startWitness(t, config)
			cases = append(cases, matrixCase{name: name + " with " + trait.name, server: server, kubeconfig: trusting(server, nil)})
		}
	}
	return cases
}

// chainCase trusts the certificate at one place of the chain, or skips verification if that is negative.
func chainCase(t *testing.T, name string, chain []*draft, trusted int, isTolerated bool) matrixCase {
	signed := sign(chain)
	server := startWitness(t, serving(signed, chain))
	var ca []byte
	if trusted >= 0 {
		ca = certificatePEM(signed[trusted])
	}
	return matrixCase{name: name, server: server, kubeconfig: trusting(server, ca), isTolerated: isTolerated, isChain: true}
}

func trusting(server *witness, ca []byte) []byte {
	trust := "insecure-skip-tls-verify: true"
	if ca != nil {
		trust = "certificate-authority-data: " + base64.StdEncoding.EncodeToString(ca)
	}
	return []byte(kubeconfigText("server: "+server.URL+"\ntls-server-name: "+serverName+"\n"+trust, "token: example"))
}

// newChain returns a root, the intermediates and a leaf.
func newChain(intermediates int) (chain []*draft) {
	for number := range intermediates + 2 {
		d := &draft{key: ecdsaKey(elliptic.P256())}
		d.Subject = pkix.Name{CommonName: fmt.Sprint("CA ", number)}
		d.NotBefore = time.Now().Add(-time.Hour)
		d.NotAfter = time.Now().AddDate(0, 0, 1)
		d.BasicConstraintsValid = true
		d.IsCA = number <= intermediates
		if !d.IsCA {
			d.Subject.CommonName = serverName
			d.DNSNames = []string{serverName}
			d.URIs = []*url.URL{{Scheme: "spiffe", Host: "team-a.test"}}
		}
		chain = append(chain, d)
	}
	return chain
}

func sign(chain []*draft) (signed [][]byte) {
	for number, subject := range chain {
		issuer := chain[max(0, number-1)]
		template := subject.Certificate
		template.SignatureAlgorithm = issuer.signsWith
		der := must(x509.CreateCertificate(rand.Reader, &template, &issuer.Certificate, subject.key.Public(), issuer.key))
		if subject.rewrite != nil {
			var parts, fields []asn1.RawValue
			must(asn1.Unmarshal(der, &parts))
			must(asn1.Unmarshal(parts[0].FullBytes, &fields))
			parts[0] = asn1.RawValue{FullBytes: must(asn1.Marshal(subject.rewrite(fields)))}
			digest := sha256.Sum256(parts[0].FullBytes)
			signature := must(issuer.key.Sign(rand.Reader, digest[:], crypto.SHA256))
			parts[2] = asn1.RawValue{Tag: asn1.TagBitString, Bytes: append([]byte{0}, signature...)}
			der = must(asn1.Marshal(parts))
		}
		signed = append(signed, der)
	}
	return signed
}

// serving presents all of the chain but its root.
func serving(signed [][]byte, chain []*draft) *tls.Config {
	presented := slices.Clone(signed[1:])
	slices.Reverse(presented)
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: presented, PrivateKey: chain[len(chain)-1].key}}}
}

func extension(isCritical bool, value string, id ...int) func(*draft) {
	return func(d *draft) {
		d.ExtraExtensions = append(d.ExtraExtensions, pkix.Extension{Id: id, Critical: isCritical, Value: []byte(value)})
	}
}

func purpose(usage x509.ExtKeyUsage) func(*draft) {
	return func(d *draft) { d.ExtKeyUsage = []x509.ExtKeyUsage{usage} }
}

func rewritten(rewrite func([]asn1.RawValue) []asn1.RawValue) func(*draft) {
	return func(d *draft) { d.rewrite = rewrite }
}

func ifCA(d *draft, domain string) []string {
	if d.IsCA {
		return []string{domain}
	}
	return nil
}

func ecdsaKey(curve elliptic.Curve) crypto.Signer {
	return must(ecdsa.GenerateKey(curve, rand.Reader))
}

func certificatePEM(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

// must is for making test data, where an error is a mistake in the test.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
