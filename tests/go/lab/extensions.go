package lab

import (
	"strings"

	"github.com/stretchr/testify/require"
	servertesting "k8s.io/apiextensions-apiserver/pkg/cmd/server/testing"
)

// StartExtensions runs the newest apiextensions-apiserver in this process. It serves only custom
// resources, but with the newest request handlers, which compress streaming lists. It leaves
// authentication and authorization to the cluster.
func (c *Cluster) StartExtensions(flags ...string) *Server {
	serving := c.CA.Server()
	kubeconfig := WriteFile(c.t, "kubeconfig", Kubeconfig(c.t, c.Admin()))
	server, err := servertesting.StartTestServer(c.t, nil, append([]string{
		"--etcd-servers=" + c.etcd,
		"--etcd-prefix=/extensions",
		"--kubeconfig=" + kubeconfig,
		"--authentication-kubeconfig=" + kubeconfig,
		"--authorization-kubeconfig=" + kubeconfig,
		"--authentication-skip-lookup",
		"--enable-priority-and-fairness=false",
		"--disable-admission-plugins=NamespaceLifecycle,MutatingAdmissionWebhook,MutatingAdmissionPolicy," +
			"ValidatingAdmissionWebhook,ValidatingAdmissionPolicy",
		fileFlag(c.t, "tls-cert-file", serving.Certificate),
		fileFlag(c.t, "tls-private-key-file", serving.Key),
	}, flags...), nil)
	require.NoError(c.t, err)
	c.t.Cleanup(server.TearDownFn)
	return newServer(c.t, strings.TrimPrefix(server.ClientConfig.Host, "https://"), c.CA, c.adminToken)
}
