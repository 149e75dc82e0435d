package lab

import (
	"github.com/stretchr/testify/require"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/rest"
)

// FleetRules lets a caller do anything but impersonate, in every cluster of the sources that tests use.
const FleetRules = `
- apiGroups: [secret.fleetgate.dev, capi.fleetgate.dev]
  resources: ["*"]
  verbs: [use, get, head, list, watch, create, update, patch, delete, deletecollection, escalate, bind, approve, sign, attest]`

// Management is a cluster in which fleetgate has the rights of config/rbac.yaml and no more.
type Management struct {
	*Cluster
	kubeconfig string
}

func NewManagement(cluster *Cluster) *Management {
	const user = "system:serviceaccount:fleetgate:fleetgate"
	cluster.ApplyFile("config/rbac.yaml")
	cluster.WaitUntilAllowed(user, authorizationv1.ResourceAttributes{
		Group: "authentication.k8s.io", Resource: "tokenreviews", Verb: "create",
	})
	kubeconfig := Kubeconfig(cluster.t, cluster.WithToken(cluster.Token("fleetgate", "fleetgate")))
	return &Management{Cluster: cluster, kubeconfig: WriteFile(cluster.t, "management", kubeconfig)}
}

// Enrol writes the Secret of a cluster, and returns the cluster's id.
func (m *Management) Enrol(name string, config *rest.Config) string {
	m.WriteKubeconfig(name, Kubeconfig(m.t, config))
	return "secret/default/" + name
}

func (m *Management) WriteKubeconfig(name string, kubeconfig []byte) {
	m.WriteSecret(corev1apply.Secret(name, "default").
		WithLabels(map[string]string{"fleetgate.dev/cluster": "true"}).
		WithData(map[string][]byte{"value": kubeconfig}))
}

// Remove deletes the Secret of a cluster.
func (m *Management) Remove(name string) {
	require.NoError(m.t, m.Typed.CoreV1().Secrets("default").Delete(m.t.Context(), name, metav1.DeleteOptions{}))
}

func (m *Management) WriteSecret(secret *corev1apply.SecretApplyConfiguration) {
	secrets := m.Typed.CoreV1().Secrets(*secret.Namespace)
	_, err := secrets.Apply(m.t.Context(), secret, metav1.ApplyOptions{FieldManager: "lab"})
	require.NoError(m.t, err)
}
