package tests

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"fleetgate.dev/tests/lab"
)

// TestDifferential sends the same requests to an API server and through the proxy, and compares
// the status, headers and body of the replies.
func TestDifferential(t *testing.T) {
	management := lab.NewManagement(lab.StartCluster(t))
	management.ApplyFile(widgetCRD)
	management.ApplyFile("tests/go/testdata/objects.yaml")
	extensions := management.StartExtensions("--feature-gates=CBORServingAndStorage=true")
	extensions.ApplyFile(widgetCRD)
	for _, server := range []*lab.Server{management.Server, extensions} {
		// Replies over 128 KiB are compressed.
		for number := range 3 {
			server.Apply(widget("default", fmt.Sprint("large-", number), 50_000))
		}
	}
	proxy := management.StartProxy(t, lab.ServeItself)
	caller := management.NewAccount(lab.FleetRules)
	seen := &observations{differences: map[string]bool{}, counts: map[string]int{}}
	newPairAt := func(address, name string, server *lab.Server, protocol string) pair {
		enrolled := server.Admin()
		enrolled.Host = "https://" + address
		id := management.Enrol(name, enrolled)
		config := proxy.Config(id, caller.Token)
		lab.WaitUntilServing(t, config)
		return pair{
			server:  server,
			id:      id,
			direct:  newEndpoint(t, server.Admin(), protocol),
			proxied: newEndpoint(t, config, protocol),
			seen:    seen,
		}
	}

	for round, protocol := range []string{"HTTP/2.0", "HTTP/1.1"} {
		core := newPairAt(management.Address, "core", management.Server, protocol)
		newest := newPairAt(extensions.Address, "newest", extensions, protocol)
		t.Run(strings.ReplaceAll(protocol, "/", ""), func(t *testing.T) {
			var reads sync.WaitGroup
			core.startReads(t, &reads, core.groupVersions(t)...)
			// That server has no list of its groups.
			newest.startReads(t, &reads, "apiextensions.k8s.io/v1", "lab.test/v1")
			// A far cluster is asked for gzip whether or not the caller asks.
			for name, server := range map[string]*lab.Server{"far-core": management.Server, "far-newest": extensions} {
				link := lab.NewFarLink(t, server.Address, lab.Distance{RoundTrip: 12 * time.Millisecond, Megabits: 1000})
				// Under a name that is in use, the proxy could still answer through the earlier link.
				far := newPairAt(link.Address, fmt.Sprint(name, "-", round), server, protocol)
				roundTrip := fmt.Sprintf("fleetgate_cluster_round_trip_seconds{cluster=%q}", far.id)
				lab.Until(t, "the link to be measured", func() bool { return proxy.Metric(roundTrip) > 0 })
				before := link.ReplyBytes()
				list := far.compare(t, get("/apis/lab.test/v1/widgets", jsonType))
				assert.Less(t, link.ReplyBytes()-before, int64(len(list.Body)), name)
				far.startReads(t, &reads, "lab.test/v1")
			}
			reads.Wait()
			t.Run("documents", core.compareDocuments)
			t.Run("writes", func(t *testing.T) { core.compareWrites(t, configMaps, deployments, clusterRoles, widgets) })
			t.Run("writes to the newest server", func(t *testing.T) { newest.compareWrites(t, widgets) })
		})
	}

	t.Run("the manual lists each difference", func(t *testing.T) {
		assert.ElementsMatch(t, documentedDifferences(t), slices.Collect(maps.Keys(seen.differences)))
	})
	t.Run("every format was really served", func(t *testing.T) {
		t.Log(seen.counts)
		for _, format := range []string{
			jsonType, yamlType, protobufType, protobufType + ";stream=watch", cborType, cborType + "-seq", "gzip",
		} {
			assert.Positive(t, seen.counts[format], format)
		}
	})
}

// pair is the two ways to one API server.
type pair struct {
	server          *lab.Server
	id              string
	direct, proxied endpoint
	seen            *observations
}

// observations keeps the comparison honest: it shows what was compared, and what was excused.
type observations struct {
	mutex       sync.Mutex
	differences map[string]bool
	counts      map[string]int
}

// compare requires a read to get the same reply both ways. The server's own writes change
// replies, so a difference counts only if direct reads before and after it agree.
func (p pair) compare(t *testing.T, r request) reply {
	before := p.direct.send(t, r)
	for range 20 {
		proxied := p.proxied.send(t, r)
		difference := p.difference(r, before, proxied)
		if difference == "" {
			return before
		}
		after := p.direct.send(t, r)
		if p.difference(r, after, proxied) == "" {
			return after
		}
		if before.Body == after.Body && before.Headers.Get("Content-Length") == after.Headers.Get("Content-Length") {
			t.Fatalf("%s %s with %v (-direct +proxied):\n%s", r.method, r.path, r.headers, difference)
		}
		before = after
	}
	t.Fatalf("%s never stopped changing", r.path)
	return reply{}
}

// difference describes how two replies differ, apart from what the manual permits.
func (p pair) difference(r request, direct, proxied reply) string {
	expected := direct
	expected.Headers = direct.Headers.Clone()
	var excused []string
	expect := func(name string, values ...string) {
		if !slices.Equal(expected.Headers[name], values) {
			excused = append(excused, name)
		}
		expected.Headers[name] = values
		if len(values) == 0 {
			delete(expected.Headers, name)
		}
	}

	expect("Fleetgate-Cluster", p.id)
	for _, name := range []string{"Audit-Id", "Date"} {
		if len(direct.Headers[name]) == len(proxied.Headers[name]) {
			expect(name, proxied.Headers[name]...)
		}
	}
	if p.direct.protocol == "HTTP/1.1" && direct.Headers["Content-Length"] == nil {
		expect("Content-Length", proxied.Headers["Content-Length"]...)
	}
	if location := direct.Headers.Get("Location"); strings.HasPrefix(location, "/") {
		expect("Location", "/clusters/"+p.id+location)
	}
	if strings.Contains(r.path, "watch=true") {
		expect("Content-Encoding")
		expect("Vary", slices.DeleteFunc(slices.Clone(direct.Headers["Vary"]), func(value string) bool {
			return value == "Accept-Encoding"
		})...)
	}

	difference := cmp.Diff(expected, proxied)
	if difference == "" {
		p.seen.add(proxied, excused)
	}
	return difference
}

func (o *observations) add(agreed reply, excused []string) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	for _, name := range excused {
		o.differences[name] = true
	}
	o.counts["all"]++
	if agreed.Code < 300 {
		o.counts[agreed.Headers.Get("Content-Type")]++
		o.counts[agreed.Headers.Get("Content-Encoding")]++
	}
}

// documentedDifferences returns the headers in the first column of the manual's table.
func documentedDifferences(t *testing.T) []string {
	manual, err := os.ReadFile(lab.Repository("docs/reference/requests.md"))
	require.NoError(t, err)
	_, section, _ := strings.Cut(string(manual), "## Differences from a direct connection")
	section, _, _ = strings.Cut(section, "\n## ")
	var names []string
	for _, cell := range regexp.MustCompile(`(?m)^\|[^|]*`).FindAllString(section, -1) {
		for _, match := range regexp.MustCompile("`(.*?)`").FindAllStringSubmatch(cell, -1) {
			names = append(names, match[1])
		}
	}
	return names
}
