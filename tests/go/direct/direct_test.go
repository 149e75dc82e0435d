// Package direct times each kind of work through the proxy and directly. benches/README.md
// describes the method.
package direct

import (
	"crypto/rand"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"fleetgate.dev/tests/lab"
)

const (
	fewestRounds  = 4
	timeForRounds = 4 * time.Second

	pods     = 1500
	shards   = 20
	events   = 70
	queried  = 4
	bulkSize = 48 << 20
)

//go:embed pod.yaml
var podTemplate string

// podCopies are custom resources with a pod's content, since the newest server has no pods.
var podCopies = schema.GroupVersionResource{Group: "lab.test", Version: "v1", Resource: "podcopies"}

const podCopyCRD = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podcopies.lab.test}
spec:
  group: lab.test
  scope: Namespaced
  names: {kind: PodCopy, plural: podcopies}
  versions:
  - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}`

type link struct {
	name string
	lab.Distance
	// size is that of a log, a copied file and a forwarded download.
	size int
}

var links = []link{
	{"thin", lab.Distance{RoundTrip: 50 * time.Millisecond, Megabits: 20}, 1_300_000},
	{"wide", lab.Distance{RoundTrip: 150 * time.Millisecond, Megabits: 2000}, 7_100_000},
	{"near", lab.Distance{Megabits: 100_000}, 7_100_000},
}

// way is how a client reaches the servers: directly, through the proxy, or through an agent too.
type way struct {
	core, newest *rest.Config
	// query is the URL of a fleet query. Directly it is empty, and the client asks each of the members.
	query   string
	members []*rest.Config
	size    int
	// eventsAfter is a version of the ConfigMaps that the events follow.
	eventsAfter string
}

// client does one piece of work by name, and returns how long that took.
type client func(b *testing.B, work string) time.Duration

type world struct {
	*lab.Management
	newest      *lab.Server
	token       string
	eventsAfter string
}

func BenchmarkDirect(b *testing.B) {
	klog.SetLogger(logr.Discard())
	w := newWorld(b)
	for _, link := range links {
		b.Run(link.name, func(b *testing.B) {
			ways := w.ways(b, link)
			b.Run("client-go", func(b *testing.B) { compare(b, link, ways, newGoClient) })
			b.Run("python", func(b *testing.B) { compare(b, link, ways, newPythonClient) })
		})
	}
}

func compare(b *testing.B, link link, ways [3]way, newClient func(*testing.B, way) client) {
	var clients []client
	for _, way := range ways {
		clients = append(clients, newClient(b, way))
	}
	for _, work := range works {
		// 48 MiB would take 20 seconds on the thin link.
		if work.name == "bulk" && link.name == "thin" {
			continue
		}
		b.Run(work.name, func(b *testing.B) {
			var times [3][]float64
			for round, began := 0, time.Now(); round < fewestRounds || time.Since(began) < timeForRounds; round++ {
				for index, client := range clients {
					times[index] = append(times[index], client(b, work.name).Seconds()*1e3)
				}
			}
			b.ReportMetric(0, "ns/op")
			direct := slices.Min(times[0])
			b.ReportMetric(direct, "direct-ms")
			b.ReportMetric(slices.Min(times[1])/direct, "proxy/direct")
			b.ReportMetric(slices.Min(times[2])/direct, "with-agent/direct")
			// The least time hides a dial, a window that has yet to grow, and a stall.
			b.Logf("each round in ms: directly %.0f, proxy %.0f, with an agent %.0f", times[0], times[1], times[2])
		})
	}
}

func newWorld(b *testing.B) *world {
	w := &world{Management: lab.NewManagement(lab.StartCluster(b))}
	w.token = w.NewAccount(lab.FleetRules).Token
	w.newest = w.StartExtensions()
	w.newest.Apply(podCopyCRD)
	w.Apply(podCopyCRD)
	startKubelet(b, w.Server)
	podResource := schema.GroupVersionResource{Version: "v1", Resource: "pods"}
	for number := range pods {
		text := regexp.MustCompile("@").ReplaceAllStringFunc(podTemplate, func(string) string {
			return strings.ToLower(rand.Text()[:12])
		})
		text = strings.NewReplacer("NUMBER", fmt.Sprint(number), "SHARD", fmt.Sprint(number%shards)).Replace(text)
		pod, err := w.Dynamic.Resource(podResource).Namespace("default").Create(b.Context(), lab.Objects(b, text)[0], metav1.CreateOptions{})
		require.NoError(b, err)
		podCopy := &unstructured.Unstructured{Object: map[string]any{"apiVersion": "lab.test/v1", "kind": "PodCopy", "pod": pod.Object}}
		podCopy.SetName(pod.GetName())
		_, err = w.newest.Dynamic.Resource(podCopies).Namespace("default").Create(b.Context(), podCopy, metav1.CreateOptions{})
		require.NoError(b, err)
	}
	configMaps := w.Typed.CoreV1().ConfigMaps("default")
	for number := range 1 + events {
		change := corev1apply.ConfigMap("changing", "default").WithData(map[string]string{"text": lab.Noise(9000)})
		changed, err := configMaps.Apply(b.Context(), change, metav1.ApplyOptions{FieldManager: "lab"})
		require.NoError(b, err)
		if number == 0 {
			w.eventsAfter = changed.ResourceVersion
		}
	}
	return w
}

func (w *world) ways(b *testing.B, link link) [3]way {
	agents := lab.FreeAddress(b)
	proxy := w.StartProxy(b, fmt.Sprintf("%s\nagents: {listen: %q}\nlimits: {memoryBudget: 512Mi}", lab.ServeItself, agents))
	far := func(server *lab.Server) *rest.Config {
		config := server.Admin()
		config.Host = "https://" + lab.NewFarLink(b, server.Address, link.Distance).Address
		return config
	}
	// A cluster has a link of its own, as it would in a fleet.
	enrol := func(name string, server *lab.Server, hasAgent bool) (string, *rest.Config) {
		name = fmt.Sprintf("%s-%s-%t", link.name, name, hasAgent)
		id, secret := "secret/default/"+name, corev1apply.Secret(name, "default")
		if hasAgent {
			secret.WithAnnotations(map[string]string{"fleetgate.dev/agent": fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(name)))})
		}
		w.WriteSecret(secret.WithLabels(map[string]string{"fleetgate.dev/cluster": "true"}).
			WithData(map[string][]byte{"value": lab.Kubeconfig(b, far(server))}))
		b.Cleanup(func() { w.Remove(name) })
		if hasAgent {
			lab.Start(b, lab.Fleetgate(b, "agent", "--cluster", id, "--target", server.Address,
				"--server", "https://"+lab.NewFarLink(b, agents, link.Distance).Address,
				"--certificate-authority", lab.WriteFile(b, "ca.crt", proxy.CA.PEM),
				"--token-file", lab.WriteFile(b, "token", []byte(name)), "--admin-listen", lab.FreeAddress(b)))
		}
		config := proxy.Config(id, w.token)
		lab.WaitUntilServing(b, config)
		return id, config
	}
	ways := [3]way{{core: far(w.Server), newest: far(w.newest)}}
	for range queried {
		ways[0].members = append(ways[0].members, far(w.Server))
	}
	for index, hasAgent := range []bool{false, true} {
		way := &ways[1+index]
		_, way.newest = enrol("newest", w.newest, hasAgent)
		way.query = "https://" + proxy.Address + "/fleet/v1/query" + queriedPath
		for number := range queried {
			var id string
			id, way.core = enrol(fmt.Sprint(number), w.Server, hasAgent)
			way.query += "&clusterId=" + id
		}
	}
	for index := range ways {
		ways[index].size, ways[index].eventsAfter = link.size, w.eventsAfter
	}
	return ways
}
