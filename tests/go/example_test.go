package tests

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"fleetgate.dev/tests/lab"
)

const exampleUser = "system:serviceaccount:cluster-identity:cluster-identity"

// example is the program in examples/controller, with the rights that its manifests give it.
type example struct {
	*lab.Process
	t          testing.TB
	management *lab.Management
	managed    *lab.Cluster
	proxy      *lab.Proxy
	service    *lab.Link
}

func startExample(t testing.TB) *example {
	clusters := lab.StartClusters(t, 2)
	e := &example{t: t, management: lab.NewManagement(clusters[0]), managed: clusters[1]}
	e.management.ApplyFile("examples/controller/deploy.yaml")
	e.management.WaitUntilAllowed(exampleUser, authorizationv1.ResourceAttributes{
		Group: "secret.fleetgate.dev", Resource: "clusters", Verb: "use",
	})
	e.proxy = e.management.StartProxy(t, lab.ServeItself)
	e.service = lab.NewLink(t, e.proxy.Address)
	token := e.management.Token("cluster-identity", "cluster-identity", "fleetgate")
	e.Process = lab.Start(t, exec.Command(lab.Program(t, "go/controller"),
		"--server=https://"+e.service.Address,
		"--ca-file="+lab.WriteFile(t, "ca.crt", e.proxy.CA.PEM),
		"--token-file="+lab.WriteFile(t, "token", []byte(token))))
	return e
}

// enrol adds the managed cluster under a name, and waits until the example has written to it.
func (e *example) enrol(name string) {
	e.waitForIdentity("default", e.management.Enrol(name, e.managed.Admin()))
}

func (e *example) waitForIdentity(namespace, id string) {
	lab.Until(e.t, "the example to write "+id, func() bool {
		e.RequireRunning()
		identity, err := e.managed.Typed.CoreV1().ConfigMaps(namespace).Get(e.t.Context(), "cluster-identity", metav1.GetOptions{})
		return err == nil && identity.Data["id"] == id
	})
}

func (e *example) waitUntilStopped(name string) {
	lab.Until(e.t, "the example to let go of "+name, func() bool {
		return strings.Contains(e.Log(), "stopping cluster=secret/default/"+name+"\n")
	})
}

func TestExampleController(t *testing.T) {
	t.Parallel()
	e := startExample(t)
	for _, verb := range []string{"get", "list", "watch"} {
		require.False(t, e.management.Allows(exampleUser, authorizationv1.ResourceAttributes{Resource: "secrets", Verb: verb}))
	}

	t.Log("a new cluster is picked up, and its changes are followed")
	e.enrol("first")
	e.managed.Apply(namespace("later"))
	e.waitForIdentity("later", "secret/default/first")
	require.NoError(t, e.managed.Typed.CoreV1().ConfigMaps("later").Delete(t.Context(), "cluster-identity", metav1.DeleteOptions{}))
	e.waitForIdentity("later", "secret/default/first")

	t.Log("a deleted cluster is let go")
	e.management.Remove("first")
	e.waitUntilStopped("first")

	t.Log("so is one that was deleted while the proxy was down")
	e.enrol("second")
	e.service.Route()
	e.proxy.Terminate()
	e.management.Remove("second")
	e.proxy = e.proxy.Replica()
	e.service.Route(e.proxy.Address)
	e.waitUntilStopped("second")

	t.Log("a cluster that is down holds up no other")
	down := e.managed.Admin()
	down.Host = "https://" + lab.FreeAddress(t)
	e.management.Enrol("down", down)
	e.enrol("third")

	t.Log("a replaced cluster gets a new manager")
	lab.Until(t, "the first UID to be known", func() bool { return strings.Contains(e.Log(), "identified cluster=secret/default/third") })
	e.managed = e.management.Cluster
	e.enrol("third")
	e.waitUntilStopped("third")
	e.Terminate()
}

// BenchmarkExamplePickup times from writing a new cluster's Secret to the example's first write in
// that cluster, and from deleting the Secret to the example's letting go.
func BenchmarkExamplePickup(b *testing.B) {
	e := startExample(b)
	var pickups, releases []float64
	for b.Loop() {
		name := fmt.Sprint("cluster-", len(pickups))
		began := time.Now()
		e.enrol(name)
		pickups = append(pickups, time.Since(began).Seconds())
		began = time.Now()
		e.management.Remove(name)
		e.waitUntilStopped(name)
		releases = append(releases, time.Since(began).Seconds())
	}
	for what, seconds := range map[string][]float64{"pickup": pickups, "release": releases} {
		slices.Sort(seconds)
		b.ReportMetric(seconds[len(seconds)/2], "s/median-"+what)
		b.ReportMetric(slices.Max(seconds), "s/slowest-"+what)
	}
}
