package tests

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"fleetgate.dev/tests/lab"
)

// followsWithin is how soon a cache must show the cluster that its id now leads to.
const followsWithin = 30 * time.Second

// TestManagersFollowAReplacedCluster gives each case its own id and managers, since an informer
// that has just listed waits longer before it lists again.
func TestManagersFollowAReplacedCluster(t *testing.T) {
	t.Parallel()
	// The two have separate stores, so that their versions are unrelated.
	clusters := lab.StartClusters(t, 2)
	management, low, high := lab.NewManagement(clusters[0]), clusters[1], lab.StartCluster(t)
	first := management.StartProxy(t, "")
	replicas := []*lab.Proxy{first, first.Replica()}
	token := management.NewAccount(lab.FleetRules).Token

	// Each returns once a replica has shown the gap, if there is one.
	gaps := map[string]func(name string, caller *rest.Config){
		"rewritten": func(string, *rest.Config) {},
		"invalid": func(name string, _ *rest.Config) {
			management.WriteKubeconfig(name, []byte("{{ oops"))
			lab.Until(t, "the Secret to be found invalid", func() bool {
				return strings.Contains(first.Health("secret/default/"+name), "not a kubeconfig")
			})
		},
		"deleted": func(name string, caller *rest.Config) {
			management.Remove(name)
			lab.Until(t, "the cluster to be gone", func() bool { return lab.Get(t, caller, "/api") != nil })
		},
	}
	for change, gap := range gaps {
		for order, pair := range map[string][2]*lab.Cluster{"higher": {low, high}, "lower": {high, low}} {
			name, old, next := change+"-"+order, pair[0], pair[1]
			old.Apply(namespace(name))
			next.Apply(namespace(name))
			writeConfigMaps(t, old, name, "old", "both")
			writeConfigMaps(t, next, name, "both", "new")
			for revision(t, high) < revision(t, low)+100 {
				writeConfigMaps(t, high, "default", "filler")
			}

			id := management.Enrol(name, old.Admin())
			var views []func() versions
			for _, replica := range replicas {
				lab.WaitUntilServing(t, replica.Config(id, token))
				views = append(views, startCache(t, replica.Config(id, token), name))
			}
			views = append(views, startCache(t, takingTurns(first.Config(id, token), replicas), name))
			watch := startFleetWatch(t, first.Config(id, token), name, "&clusterId="+id)
			views = append(views, func() versions { return watch.view(id) })
			waitUntilEqual := func(cluster *lab.Cluster) {
				for _, view := range views {
					lab.Eventually(t, name+" to show in the cache", func() error {
						return view().differenceFrom(versionsOn(t, cluster.Server, configMapResource, name))
					})
				}
			}
			waitUntilEqual(old)

			gap(name, first.Config(id, token))
			began := time.Now()
			management.Enrol(name, next.Admin())
			waitUntilEqual(next)
			t.Log(name, "took", time.Since(began).Round(100*time.Millisecond))
			assert.Less(t, time.Since(began), followsWithin, name)
			writeConfigMaps(t, next, name, "later")
			waitUntilEqual(next)
		}
	}
}

// startCache runs a manager that caches one namespace's ConfigMaps, and returns a view of them.
func startCache(t *testing.T, config *rest.Config, namespace string) func() versions {
	runner, err := ctrl.NewManager(config, ctrl.Options{
		Cache:   cache.Options{DefaultNamespaces: map[string]cache.Config{namespace: {}}},
		Metrics: metrics.Options{BindAddress: "0"},
	})
	require.NoError(t, err)
	_, err = runner.GetCache().GetInformer(t.Context(), &corev1.ConfigMap{})
	require.NoError(t, err)
	go func() { assert.NoError(t, runner.Start(t.Context())) }()
	require.True(t, runner.GetCache().WaitForCacheSync(t.Context()))
	return func() versions { return cachedConfigMaps(t, runner) }
}

// takingTurns sends each request to another replica than the last, as the worst balancer would.
func takingTurns(config *rest.Config, replicas []*lab.Proxy) *rest.Config {
	var sent atomic.Int64
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(request *http.Request) (*http.Response, error) {
			request = request.Clone(request.Context())
			request.URL.Host = replicas[int(sent.Add(1))%len(replicas)].Address
			return next.RoundTrip(request)
		})
	})
	return config
}

func writeConfigMaps(t *testing.T, cluster *lab.Cluster, namespace string, names ...string) {
	for _, name := range names {
		object := corev1apply.ConfigMap(name, namespace).WithData(map[string]string{"at": fmt.Sprint(time.Now())})
		_, err := cluster.Typed.CoreV1().ConfigMaps(namespace).Apply(t.Context(), object, metav1.ApplyOptions{FieldManager: "lab"})
		require.NoError(t, err)
	}
}

func revision(t *testing.T, cluster *lab.Cluster) int {
	list, err := cluster.Typed.CoreV1().Namespaces().List(t.Context(), metav1.ListOptions{Limit: 1})
	require.NoError(t, err)
	number, err := strconv.Atoi(list.ResourceVersion)
	require.NoError(t, err)
	return number
}
