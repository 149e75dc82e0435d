package lab

import (
	"crypto/rand"
	"net"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// Cluster is a real kube-apiserver. Each has its own CA and signing key, so a request that is sent
// to the wrong one fails.
type Cluster struct {
	*Server
	etcd    string
	flags   []string
	process *Process
}

func StartCluster(t testing.TB) *Cluster {
	return StartClusters(t, 1)[0]
}

// StartClusters starts them all at once, on one etcd.
func StartClusters(t testing.TB, count int) []*Cluster {
	etcd := startEtcd(t)
	var clusters []*Cluster
	for range count {
		cluster := newCluster(t, etcd)
		cluster.launch()
		clusters = append(clusters, cluster)
	}
	for _, cluster := range clusters {
		cluster.waitUntilReady()
	}
	return clusters
}

func newCluster(t testing.TB, etcd string) *Cluster {
	ca := NewAuthority(t)
	address := FreeAddress(t)
	_, port, err := net.SplitHostPort(address)
	require.NoError(t, err)
	token := rand.Text()
	serving := ca.Server()
	_, signingKey := newKey(t)
	flags := []string{
		"--etcd-servers=" + etcd,
		"--etcd-prefix=/" + port,
		"--secure-port=" + port,
		"--bind-address=127.0.0.1",
		"--advertise-address=127.0.0.1",
		"--endpoint-reconciler-type=none",
		"--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-cluster-ip-range=198.51.100.0/24",
		"--disable-admission-plugins=ServiceAccount",
		"--feature-gates=CBORServingAndStorage=true,WatchList=true",
		fileFlag(t, "tls-cert-file", serving.Certificate),
		fileFlag(t, "tls-private-key-file", serving.Key),
		fileFlag(t, "client-ca-file", ca.PEM),
		fileFlag(t, "token-auth-file", []byte(token+",admin,1,system:masters\n")),
		fileFlag(t, "service-account-key-file", signingKey),
		fileFlag(t, "service-account-signing-key-file", signingKey),
	}
	return &Cluster{Server: newServer(t, address, ca, token), etcd: etcd, flags: flags}
}

func (c *Cluster) Kill() {
	c.process.Kill()
}

// Revive starts a killed API server again, with the same port and data.
func (c *Cluster) Revive() {
	c.launch()
	c.waitUntilReady()
}

func (c *Cluster) launch() {
	c.process = Start(c.t, exec.Command(Program(c.t, "tools/bin/kube-apiserver"), c.flags...))
}

func (c *Cluster) waitUntilReady() {
	for _, path := range []string{"/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-system"} {
		Eventually(c.t, "kube-apiserver to start", func() error {
			c.process.RequireRunning()
			return Get(c.t, c.Admin(), path)
		})
	}
}

// Get reads a path, and returns only whether that failed.
func Get(t testing.TB, config *rest.Config, path string) error {
	client := kubernetes.NewForConfigOrDie(config).RESTClient()
	return client.Get().AbsPath(path).Do(t.Context()).Error()
}

func fileFlag(t testing.TB, name string, content []byte) string {
	return "--" + name + "=" + WriteFile(t, name, content)
}
