package tests

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"fleetgate.dev/tests/lab"
)

// matrixCase is a kubeconfig that goes to client-go, to the proxy, and to one of fleetgate's commands.
type matrixCase struct {
	name       string
	server     *witness
	kubeconfig []byte
	// files are beside the kubeconfig.
	files map[string][]byte
	// isTolerated is set if fleetgate may serve it although client-go does not. For a chain, that
	// holds only for those that the first release served.
	isTolerated bool
	isChain     bool
}

// witness is a server that answers anything, and notes who its last caller was.
type witness struct {
	*httptest.Server
	caller atomic.Pointer[string]
}

// outcome is who the server saw, or else why it saw nobody.
type outcome struct{ caller, refusal string }

// debugText matches the way in which Rust prints an enum or a struct.
var debugText = regexp.MustCompile(`[A-Z][a-z]+[A-Z]\w*\b|\w\(|\w \{ `)

// causes has the words that must be in the refusal of some cases, so that no cause is mistaken for another.
var causes = map[string]string{
	"RSA-1024 in the root":                            "an RSA key of 1024 bits",
	"RSA-1024 in the intermediate":                    "an RSA key of 1024 bits",
	"RSA-1024 in the leaf":                            "an RSA key of 1024 bits",
	"RSA-1024 with no verification":                   "an RSA key of 1024 bits",
	"P-224 in the root":                               "has a key that is not",
	"SHA-1 in the root":                               "signed with SHA-1",
	"SHA-1 in the intermediate":                       "signed with SHA-1",
	"critical policies in the leaf":                   "certificatePolicies as critical",
	"a critical inhibitAnyPolicy in the intermediate": "inhibitAnyPolicy as critical",
	"an unknown critical extension in the leaf":       "1.2.3.4 as critical",
	"the CA flag turned over in the leaf":             "is marked CA:TRUE",
	"the CA flag turned over in the intermediate":     "is not marked CA:TRUE",
	"only clientAuth in the leaf":                     "lacks serverAuth",
	"an end in the past in the intermediate":          "expired at",
	"a start in the future in the leaf":               "is not valid before",
	"another name in the leaf":                        "and not for " + serverName,
	"only a common name in the leaf":                  "has no subjectAltName",
	"X.509 v1 in the leaf":                            "older than X.509 v3",
	"only CBC with nothing unusual":                   "shares no cipher suite",
	"only P-521 with nothing unusual":                 "P-256 and P-384",
	"TLS 1.1 with nothing unusual":                    "neither TLS 1.2 nor TLS 1.3",
	"a tab":                                           "has a tab",
}

func TestKubeconfigsAndCertificatesAgainstClientGo(t *testing.T) {
	t.Parallel()
	cases := slices.Concat(chainCases(t), handshakeCases(t), kubeconfigCases(t))
	var paths, sources []string
	for number, c := range cases {
		path := lab.WriteFile(t, "kubeconfig", c.kubeconfig)
		for name, content := range c.files {
			require.NoError(t, os.WriteFile(filepath.Join(filepath.Dir(path), name), content, 0o600))
		}
		paths = append(paths, path)
		sources = append(sources, fmt.Sprintf("{name: c%d, path: %q}", number, path))
	}
	proxy := lab.StartProxy(t, fmt.Sprintf(`
authentication: {tokenFile: %q}
authorization: {allowGroups: [all]}
upstream: {allowInsecureTLS: true}
sources: {file: [%s]}`, lab.WriteFile(t, "tokens", []byte("own,caller,1,all")), strings.Join(sources, ", ")))

	documented := documentedRefusals(t)
	unmet := slices.Clone(documented)
	counts := map[string]int{}
	for number, c := range cases {
		id := fmt.Sprint("file/default/c", number)
		byGo := c.server.observe(func() error { return getWithClientGo(paths[number]) })
		byProxy := c.server.observe(func() error { return getFleet(proxy.Config(id, "own")) })
		byCommand := c.server.observe(func() error { return getWithCommand(t, paths[number]) })
		counts[fmt.Sprintf("client-go %t, proxy %t", byGo.refusal == "", byProxy.refusal == "")]++

		for way, ours := range map[string]outcome{"the proxy": byProxy, "a command": byCommand} {
			what := fmt.Sprintf("%s, through %s", c.name, way)
			assert.Empty(t, debugText.FindString(withoutNames(ours.refusal)), "%s: %s", what, ours.refusal)
			assert.Contains(t, ours.refusal, causes[c.name], what)
			says := func(words string) bool { return strings.Contains(ours.refusal, words) }
			unmet = slices.DeleteFunc(unmet, says)
			switch {
			case byGo.refusal == "" && ours.refusal == "":
				assert.Equal(t, byGo.caller, ours.caller, what)
			case byGo.refusal == "":
				assert.True(t, slices.ContainsFunc(documented, says), "%s: only client-go accepts it: %s", what, ours.refusal)
			case ours.refusal == "":
				t.Log("only fleetgate accepts", what)
				assert.True(t, c.isTolerated, "%s: client-go refuses it: %s", what, byGo.refusal)
			}
		}
		if c.isChain && byProxy.refusal == "" {
			hasWarning := strings.Contains(proxy.Health(id), "FlawedCertificate")
			assert.Equal(t, byGo.refusal != "", hasWarning, "the warning for %s: %s", c.name, byGo.refusal)
		}
	}
	t.Log(counts)
	for name := range causes {
		assert.True(t, slices.ContainsFunc(cases, func(c matrixCase) bool { return c.name == name }), name)
	}
	assert.Empty(t, unmet, "the manual lists refusals that no case meets")
}

func startWitness(t *testing.T, config *tls.Config) *witness {
	w := &witness{}
	w.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(reply http.ResponseWriter, request *http.Request) {
		// The command takes a server with no TLS for an admin listener, and asks it for /health. The
		// proxy's probes come at any time, and ask for neither path.
		base, isFleet := strings.CutSuffix(request.URL.Path, "/fleet/v1/clusters")
		if isFleet || base == "/health" {
			caller := fmt.Sprint(strings.TrimSuffix(base, "/health"), request.Header["Authorization"],
				request.Header["Impersonate-User"], request.Header["Impersonate-Group"])
			if request.TLS != nil && len(request.TLS.PeerCertificates) > 0 {
				caller += request.TLS.PeerCertificates[0].Subject.CommonName
			}
			w.caller.Store(&caller)
		}
		_, _ = io.WriteString(reply, `{"items": []}`)
	}))
	w.Config.ErrorLog = log.New(io.Discard, "", 0)
	// StartTLS would refuse some of the certificates.
	if config != nil {
		w.Listener = tls.NewListener(w.Listener, config)
	}
	w.Start()
	if config != nil {
		w.URL = strings.Replace(w.URL, "http", "https", 1)
	}
	t.Cleanup(w.Close)
	return w
}

func (w *witness) observe(call func() error) outcome {
	w.caller.Store(new("nobody"))
	if err := call(); err != nil {
		return outcome{refusal: err.Error()}
	}
	return outcome{caller: *w.caller.Load()}
}

func getWithClientGo(kubeconfig string) error {
	rules := &clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, nil).ClientConfig()
	if err != nil {
		return err
	}
	return getFleet(config)
}

// getFleet asks for the path that `fleetgate clusters` asks for.
func getFleet(config *rest.Config) error {
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		return err
	}
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return err
	}
	reply, err := client.Get(server.JoinPath("/fleet/v1/clusters").String())
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode == http.StatusOK {
		return nil
	}
	var status struct{ Message string }
	_ = json.NewDecoder(reply.Body).Decode(&status)
	return fmt.Errorf("%d: %s", reply.StatusCode, status.Message)
}

func getWithCommand(t *testing.T, kubeconfig string) error {
	if output, err := lab.Fleetgate(t, "clusters", "--kubeconfig", kubeconfig).CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, output)
	}
	return nil
}

// withoutNames removes the paths and the proper names that look like debug text.
func withoutNames(message string) string {
	return regexp.MustCompile(`/\S+|ChaCha20|\b[a-z]+[A-Z]\w*`).ReplaceAllString(message, "")
}

// documentedRefusals returns the words in the second column of the manual's table.
func documentedRefusals(t *testing.T) []string {
	manual, err := os.ReadFile(lab.Repository("docs/reference/compatibility.md"))
	require.NoError(t, err)
	_, section, _ := strings.Cut(string(manual), "## Kubeconfigs and certificates")
	section, _, _ = strings.Cut(section, "\n#")
	var phrases []string
	for _, match := range regexp.MustCompile(`(?m)^\|[^|]*\| "(.*?)" \|`).FindAllStringSubmatch(section, -1) {
		phrases = append(phrases, match[1])
	}
	require.NotEmpty(t, phrases)
	return phrases
}
