package lab

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/rest"
)

// ServeItself is the setting for a test that saves an API server by enrolling the management cluster.
const ServeItself = "serveManagementCluster: true"

// Proxy is one replica of the real binary.
type Proxy struct {
	*Process
	Address      string
	CA           *Authority
	t            testing.TB
	adminAddress string
	configFile   string
}

// StartProxy starts a replica that reads labelled Secrets, and waits until it is ready. The
// settings are further top-level keys of its configuration.
func (m *Management) StartProxy(t testing.TB, settings string) *Proxy {
	return StartProxy(t, fmt.Sprintf(`
management: {kubeconfig: %q}
sources: {secret: [{namespaces: ["*"]}], capi: {}}
upstream: {allowLoopback: true, retireOver: 2s}
shutdown: {drain: 2s}
%s`, m.kubeconfig, settings))
}

// StartProxy starts a replica with these top-level keys, and waits until it is ready.
func StartProxy(t testing.TB, settings string) *Proxy {
	ca := NewAuthority(t)
	serving := ca.Server()
	config := fmt.Sprintf(`
apiVersion: fleetgate.dev/v1
kind: ProxyConfig
threads: 2
tls: {certFile: %q, keyFile: %q}
%s`, WriteFile(t, "tls.crt", serving.Certificate), WriteFile(t, "tls.key", serving.Key), settings)
	template := Proxy{CA: ca, t: t, configFile: WriteFile(t, "fleetgate.yaml", []byte(config))}
	return template.Replica()
}

// Replica starts another proxy with the same configuration, on ports of its own.
func (p *Proxy) Replica() *Proxy {
	replica := *p
	replica.Address = FreeAddress(p.t)
	replica.adminAddress = FreeAddress(p.t)
	command := Fleetgate(p.t, "serve", "--config", p.configFile,
		"--listen", replica.Address, "--admin-listen", replica.adminAddress)
	replica.Process = Start(p.t, command)
	Eventually(p.t, "the proxy to be ready", func() error {
		replica.RequireRunning()
		_, err := replica.admin("/readyz")
		return err
	})
	return &replica
}

// Config is how a caller with this token reaches a cluster.
func (p *Proxy) Config(id, token string) *rest.Config {
	return newConfig("https://"+p.Address+"/clusters/"+id, p.CA, token)
}

// KubeconfigFile returns the path of what `fleetgate kubeconfig` prints for a caller that reaches
// the proxy at this address.
func (p *Proxy) KubeconfigFile(address, id, token string) string {
	kubeconfig, err := Fleetgate(p.t, "kubeconfig", id,
		"--server", "https://"+address,
		"--certificate-authority", WriteFile(p.t, "ca.crt", p.CA.PEM),
		"--token-file", WriteFile(p.t, "token", []byte(token)),
	).Output()
	require.NoError(p.t, err)
	return WriteFile(p.t, "kubeconfig", kubeconfig)
}

// Metric sums the series that start with the prefix.
func (p *Proxy) Metric(prefix string) float64 {
	scrape, err := p.admin("/metrics")
	require.NoError(p.t, err)
	sum := 0.0
	for line := range strings.Lines(scrape) {
		if strings.HasPrefix(line, prefix) {
			fields := strings.Fields(line)
			value, err := strconv.ParseFloat(fields[len(fields)-1], 64)
			require.NoError(p.t, err)
			sum += value
		}
	}
	return sum
}

// Health returns a cluster's status as JSON. Its reply is 503 for an unhealthy one.
func (p *Proxy) Health(id string) string {
	status, err := p.admin("/health/" + id)
	if err != nil {
		return err.Error()
	}
	return status
}

// WaitUntilServing waits until a caller's request reaches its cluster.
func WaitUntilServing(t testing.TB, config *rest.Config) {
	Eventually(t, "the cluster to be served", func() error { return Get(t, config, "/version") })
}

func (p *Proxy) admin(path string) (string, error) {
	reply, err := http.Get("http://" + p.adminAddress + path)
	if err != nil {
		return "", err
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	if reply.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s: %s", reply.Status, body)
	}
	return string(body), err
}

// Fleetgate is a command of the binary. It inherits no variable, so that it cannot pick up a cloud
// identity from the host.
func Fleetgate(t testing.TB, arguments ...string) *exec.Cmd {
	binary := os.Getenv("FLEETGATE_BINARY")
	if binary == "" {
		binary = Program(t, "debug/fleetgate")
	}
	command := exec.Command(binary, arguments...)
	command.Env = []string{}
	return command
}
