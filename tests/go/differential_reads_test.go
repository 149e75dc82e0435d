package tests

import (
	"encoding/json"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var encodings = []string{jsonType, protobufType, cborType}

// as asks for another representation of an object, such as a Table.
func as(encoding, kind string) string {
	return encoding + ";as=" + kind + ";g=meta.k8s.io;v=v1"
}

// resource is one entry of discovery.
type resource struct {
	metav1.APIResource
	root         string
	subresources []string
}

// startReads compares the reads of all resources at once, since each watch lasts for two seconds.
func (p pair) startReads(t *testing.T, group *sync.WaitGroup, groupVersions ...string) {
	for _, resource := range p.discover(t, groupVersions) {
		group.Go(func() {
			t.Run(path.Join("reads", path.Base(p.id), resource.root, resource.Name), func(t *testing.T) {
				if slices.Contains(resource.Verbs, "list") {
					p.compareLists(t, resource)
				}
				p.compareGets(t, resource)
				if slices.Contains(resource.Verbs, "watch") {
					p.compareWatches(t, resource)
				}
			})
		})
	}
}

func (p pair) groupVersions(t *testing.T) []string {
	groups, err := p.server.Typed.Discovery().ServerGroups()
	require.NoError(t, err)
	return metav1.ExtractGroupVersions(groups)
}

func (p pair) discover(t *testing.T, groupVersions []string) []resource {
	var resources []resource
	for _, groupVersion := range groupVersions {
		list, err := p.server.Typed.Discovery().ServerResourcesForGroupVersion(groupVersion)
		require.NoError(t, err)
		root := "/apis/" + list.GroupVersion
		if list.GroupVersion == "v1" {
			root = "/api/v1"
		}
		for _, entry := range list.APIResources {
			if strings.Contains(entry.Name, "/") {
				continue
			}
			found := resource{APIResource: entry, root: root}
			for _, other := range list.APIResources {
				if name, ok := strings.CutPrefix(other.Name, entry.Name+"/"); ok && slices.Contains(other.Verbs, "get") {
					found.subresources = append(found.subresources, name)
				}
			}
			resources = append(resources, found)
		}
	}
	require.True(t, slices.ContainsFunc(resources, func(r resource) bool { return r.Name == "widgets" }))
	return resources
}

// collection returns the path of all the resource's objects, up to the start of further parameters.
func (r resource) collection() string {
	// The server lists ComponentStatuses in a random order.
	if r.Name == "componentstatuses" {
		return r.root + "/componentstatuses?fieldSelector=metadata.name%3Detcd-0&"
	}
	return r.root + "/" + r.Name + "?"
}

func (r resource) object(namespace, name string) string {
	if r.Namespaced {
		return path.Join(r.root, "namespaces", namespace, r.Name, name)
	}
	return path.Join(r.root, r.Name, name)
}

func (p pair) compareLists(t *testing.T, r resource) {
	firstPage := decodeList(t, p.compare(t, get(r.collection()+"limit=1", jsonType)))
	for _, encoding := range encodings {
		p.compare(t, get(r.collection(), encoding))
		p.compare(t, get(r.collection(), encoding).with("Accept-Encoding", "gzip"))
		p.compare(t, get(r.collection(), as(encoding, "Table")))
		p.compare(t, get(r.collection(), as(encoding, "PartialObjectMetadataList")))
		p.compare(t, get(r.collection()+"limit=1", encoding))
		p.compare(t, get(r.collection()+"limit=1&continue="+url.QueryEscape(firstPage.Continue), encoding))
		p.compare(t, get(r.collection()+"labelSelector=a+in+(b,c)&resourceVersion=0", encoding))
		p.compare(t, get(r.collection()+"continue=nonsense", encoding))
	}
}

func (p pair) compareGets(t *testing.T, r resource) {
	missing := r.object("default", "missing")
	existing := missing
	if slices.Contains(r.Verbs, "list") {
		if items := decodeList(t, p.direct.send(t, get(r.collection()+"limit=1", jsonType))).Items; len(items) > 0 {
			existing = r.object(items[0].Namespace, items[0].Name)
		}
	}
	for _, encoding := range slices.Concat(encodings, []string{yamlType}) {
		p.compare(t, get(existing, encoding))
		p.compare(t, get(existing, as(encoding, "Table")))
		p.compare(t, get(existing, as(encoding, "PartialObjectMetadata")))
		p.compare(t, get(missing, encoding))
		for _, subresource := range r.subresources {
			// For an existing object, the other subresources would have the server dial its address.
			if slices.Contains([]string{"status", "scale", "approval", "resize", "ephemeralcontainers"}, subresource) {
				p.compare(t, get(existing+"/"+subresource, encoding))
			}
			p.compare(t, get(missing+"/"+subresource, encoding))
		}
	}
}

func (p pair) compareWatches(t *testing.T, r resource) {
	watch := r.collection() + "watch=true&timeoutSeconds=2"
	streamingList := watch + "&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
	requests := []request{
		get(watch, as(jsonType, "Table")),
		get(watch, as(protobufType, "PartialObjectMetadata")),
		get(streamingList, jsonType),
		get(streamingList, jsonType).with("Accept-Encoding", "gzip"),
		get(watch+"&resourceVersion=nonsense", jsonType),
	}
	for _, encoding := range encodings {
		requests = append(requests, get(watch, encoding))
	}
	for _, request := range requests {
		p.compare(t, request)
	}
}

func (p pair) compareDocuments(t *testing.T) {
	const aggregated = ";g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
	for _, r := range []request{
		get("/version", jsonType),
		get("/livez?verbose", "*/*"),
		get("/apis/apps", jsonType),
		get("/apis/apps/v1", protobufType),
		get("/apis/nothing/v1", jsonType),
		get("/api", jsonType+aggregated),
		get("/apis", protobufType+aggregated),
		get("/openapi/v2", "application/com.github.proto-openapi.spec.v2@v1.0+protobuf").with("Accept-Encoding", "gzip"),
		get("/openapi/v3/apis/apps/v1", jsonType),
		get("/openapi/v3/apis/apps/v1", jsonType).with("Range", "bytes=10-19"),
		get("/openapi/v3/apis/apps/v1?hash=outdated", jsonType),
		get("/api/v1/namespaces", "text/nonsense"),
		get("/api/v1/namespaces/default?pretty=true", jsonType),
		{method: http.MethodHead, path: "/version"},
		{method: http.MethodHead, path: "/livez/ping"},
	} {
		answer := p.compare(t, r)
		if tag := answer.Headers.Get("Etag"); tag != "" && answer.Code == http.StatusOK {
			require.Equal(t, http.StatusNotModified, p.compare(t, r.with("If-None-Match", tag)).Code, r.path)
		}
	}
}

func decodeList(t *testing.T, answer reply) (list metav1.PartialObjectMetadataList) {
	require.Equal(t, http.StatusOK, answer.Code, answer.Body)
	require.NoError(t, json.Unmarshal([]byte(answer.Body), &list))
	return list
}
