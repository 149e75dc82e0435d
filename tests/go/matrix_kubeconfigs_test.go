package tests

import (
	"crypto"
	"crypto/elliptic"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"net"
	"strings"
	"testing"
	"unicode/utf16"

	"sigs.k8s.io/yaml"
)

// kubeconfigText puts the fields of a cluster and of a user into a kubeconfig.
func kubeconfigText(cluster, user string) string {
	indented := func(fields string) string { return strings.ReplaceAll(fields, "\n", "\n    ") }
	return fmt.Sprintf(`apiVersion: v1
kind: Config
current-context: c
contexts:
- name: c
  context: {cluster: c, user: u}
users:
- name: u
  user:
    %s
clusters:
- name: c
  cluster:
    %s
`, indented(user), indented(cluster))
}

// kubeconfigCases crosses each way of naming a server with each way of signing in, and each way of
// writing the file with each way of saving it.
func kubeconfigCases(t *testing.T) (cases []matrixCase) {
	chain := newChain(0)
	chain[1].IPAddresses = []net.IP{net.IPv4(127, 0, 0, 1)}
	signed := sign(chain)
	config := serving(signed, chain)
	config.ClientAuth = tls.RequestClientCert
	server := startWitness(t, config)
	encode := base64.StdEncoding.EncodeToString
	ca := certificatePEM(signed[0])
	certificate, key := clientCertificate(ecdsaKey(elliptic.P256()))
	files := map[string][]byte{"ca.crt": ca, "tls.crt": certificate, "tls.key": key, "token": []byte("from-file\n")}
	add := func(name string, kubeconfig []byte) {
		cases = append(cases, matrixCase{name: name, server: server, kubeconfig: kubeconfig, files: files, isTolerated: true})
	}

	inline := "\ncertificate-authority-data: " + encode(ca)
	usual := "server: " + server.URL + inline
	for _, cluster := range []string{
		usual,
		"server: " + server.URL + "/\ncertificate-authority: ca.crt",
		"server: " + server.URL + "/base/path" + inline,
		"server: " + strings.TrimPrefix(server.URL, "https://") + inline,
		"server: " + strings.ToUpper(server.URL) + inline,
		"server: " + server.URL + "\ninsecure-skip-tls-verify: yes",
		"server: " + server.URL + "\ncertificate-authority-data: " + encode(fmt.Appendf(nil, "note\n%s%s", key, ca)),
		usual + "\ntls-server-name: " + serverName + "\nproxy-url: ''\ndisable-compression: true\nextensions: null",
	} {
		for _, user := range []string{
			"token: example",
			"tokenFile: token",
			"token: example\nclient-key: absent.key",
			"token: example\ntokenFile: token",
			"token: example\nclient-certificate-data: ''\nclient-key-data: ''",
			"username: user\npassword: 'pass:word'",
			"client-certificate: tls.crt\nclient-key: tls.key",
			"token: example\nclient-certificate-data: " + encode(certificate) + "\nclient-key-data: " + encode(key),
			"token: example\nas: other\nas-groups: [a, b]",
		} {
			add(fmt.Sprintf("%.60q with %.60q", cluster, user), []byte(kubeconfigText(cluster, user)))
		}
	}

	plain := kubeconfigText(usual, "token: example")
	aliases := strings.Replace(plain, "-data: ", "-data: &ca ", 1)
	for number := range 1000 {
		aliases += fmt.Sprintf("- {name: c%d, cluster: {certificate-authority-data: *ca}}\n", number)
	}
	for form, text := range map[string]string{
		"plain":                   plain,
		"JSON":                    string(must(yaml.YAMLToJSON([]byte(plain)))),
		"a thousand aliases":      aliases,
		"one alias more":          aliases + "- {name: last, cluster: {certificate-authority-data: *ca}}\n",
		"a merge key":             "base: &base {token: example}\n" + strings.Replace(plain, "    token: example", "    <<: *base", 1),
		"a stray key":             strings.Replace(plain, "- name: c\n  context", "- name: c\n  user: u\n  context", 1),
		"unused entries":          strings.Replace(plain, "contexts:\n", "contexts:\n- {name: old, context: {}}\n- {name: older}\n-\n", 1),
		"a comment with no space": strings.Replace(plain, "example", `"example"# note`, 1),
		"many comments":           strings.Replace(plain, "users:\n", "users:\n"+strings.Repeat("# note\n", 500), 1),
		"a key twice":             plain + "current-context: c\n",
		"a tag":                   strings.Replace(plain, "example", "!!str example", 1),
		"a folded value":          strings.Replace(plain, "example", ">-\n      example", 1),
		"a second document":       plain + "---\nkind: Other\nusers: 3\n",
		"a tab":                   strings.Replace(plain, "    token", "\ttoken", 1),
		"a no-break space":        plain + "\u00a0\u00a0\u00a0\u00a0disable-compression: true\n",
	} {
		crlf := strings.ReplaceAll(text, "\n", "\r\n")
		add(form, []byte(text))
		add(form+" with CRLF and a byte-order mark", []byte("\ufeff"+crlf))
		add(form+" from PowerShell", must(binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+crlf)))))
	}

	weakCertificate, weakKey := clientCertificate(rsa1024())
	for name, text := range map[string]string{
		"a weak client key": kubeconfigText(usual, "client-certificate-data: "+encode(weakCertificate)+"\nclient-key-data: "+encode(weakKey)),
		"no credential":     kubeconfigText(usual, "{}"),
		"a login in a URL":  kubeconfigText(strings.Replace(usual, "://", "://user:password@", 1), "token: example"),
	} {
		add(name, []byte(text))
	}
	unencrypted := startWitness(t, nil)
	return append(cases, matrixCase{name: "no TLS", server: unencrypted, kubeconfig: []byte(kubeconfigText("server: "+unencrypted.URL, "{}"))})
}

func clientCertificate(signer crypto.Signer) (certificate, key []byte) {
	chain := newChain(0)
	chain[1].key = signer
	return certificatePEM(sign(chain)[1]), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(signer))})
}
