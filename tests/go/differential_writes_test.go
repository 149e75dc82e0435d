package tests

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/runtime"
	cbordirect "k8s.io/apimachinery/pkg/runtime/serializer/cbor/direct"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	runtimejson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"
)

// sample is a kind of object that is written in every way.
type sample struct {
	collection, manifest string
	isCustom, hasScale   bool
}

var (
	configMaps = sample{
		collection: "/api/v1/namespaces/default/configmaps",
		manifest:   `{apiVersion: v1, kind: ConfigMap, data: {text: "é\n"}, binaryData: {bytes: AP8K}}`,
	}
	deployments = sample{
		collection: "/apis/apps/v1/namespaces/default/deployments",
		manifest: `{apiVersion: apps/v1, kind: Deployment, spec: {selector: {matchLabels: {a: b}},
			template: {metadata: {labels: {a: b}}, spec: {containers: [{name: main, image: none}]}}}}`,
		hasScale: true,
	}
	clusterRoles = sample{
		collection: "/apis/rbac.authorization.k8s.io/v1/clusterroles",
		manifest:   `{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole}`,
	}
	widgets = sample{
		collection: "/apis/lab.test/v1/namespaces/default/widgets",
		manifest:   `{apiVersion: lab.test/v1, kind: Widget, spec: {replicas: 1}}`,
		isCustom:   true,
		hasScale:   true,
	}
)

// step is a write, and the code that shows that it did what its name says.
type step struct {
	name string
	code int
	request
}

// compareWrites runs a script directly and then through the proxy. It ends with no object left, so
// both runs start from the same state.
func (p pair) compareWrites(t *testing.T, samples ...sample) {
	for _, sample := range samples {
		for _, encoding := range []string{jsonType, yamlType, protobufType, cborType} {
			if sample.isCustom && encoding == protobufType {
				continue
			}
			script := sample.script(t, encoding)
			var direct []reply
			for _, step := range script {
				direct = append(direct, withoutUniqueValues(t, p.direct.send(t, step.request)))
			}
			for number, step := range script {
				what := fmt.Sprintf("%s of %s in %s", step.name, sample.collection, encoding)
				proxied := withoutUniqueValues(t, p.proxied.send(t, step.request))
				assert.Equal(t, step.code, proxied.Code, "%s: %.300s", what, proxied.Body)
				assert.Empty(t, p.difference(step.request, direct[number], proxied), what)
			}
		}
	}
}

func (s sample) script(t *testing.T, encoding string) []step {
	write := func(method, path, contentType string, body []byte) request {
		headers := map[string]string{"Accept": encoding, "Content-Type": contentType}
		return request{method: method, path: s.collection + path, headers: headers, body: body}
	}
	object := func(encoding, metadata string) []byte { return s.encode(t, encoding, metadata) }
	create := func(query, metadata string) request {
		return write(http.MethodPost, "?fieldManager=a"+query, encoding, object(encoding, metadata))
	}
	patch := func(subresource, kind, body string) request {
		return write(http.MethodPatch, "/one"+subresource+"?fieldManager=a", "application/"+kind+"+json", []byte(body))
	}
	apply := func(query, value string) request {
		body := object(jsonType, "{name: two, labels: {written: "+value+"}}")
		if encoding == cborType {
			body = object(cborType, "{name: two, labels: {written: "+value+"}}")
			return write(http.MethodPatch, "/two?"+query, "application/apply-patch+cbor", body)
		}
		return write(http.MethodPatch, "/two?"+query, "application/apply-patch+yaml", body)
	}
	remove := func(path, options string) request { return write(http.MethodDelete, path, jsonType, []byte(options)) }
	// A custom resource has no strategic merge, and is updated only with its version.
	ifCustom := func(custom, builtIn int) int {
		if s.isCustom {
			return custom
		}
		return builtIn
	}

	steps := []step{
		{"a dry create", 201, create("&dryRun=All", "{name: one}")},
		{"a create", 201, create("", "{name: one, labels: {written: first}}")},
		{"a second create", 409, create("", "{name: one}")},
		{"an invalid create", 422, create("", "{name: a/b}")},
		{"a malformed create", 400, write(http.MethodPost, "", encoding, []byte("{"))},
		{"a create of an unknown type", 415, write(http.MethodPost, "", "text/nonsense", []byte("{}"))},
		{"an update", ifCustom(422, 200), write(http.MethodPut, "/one?fieldManager=a", encoding, object(encoding, "{name: one}"))},
		{"a stale update", 409, write(http.MethodPut, "/one", encoding, object(encoding, `{name: one, resourceVersion: "1"}`))},
		{"a merge patch", 200, patch("", "merge-patch", `{"metadata": {"labels": {"merged": "yes"}}}`)},
		{"a patch that warns", 200, patch("", "merge-patch", `{"unknown": 1, "unheardOf": 2}`)},
		{"a JSON patch", 200, patch("", "json-patch", `[{"op": "remove", "path": "/metadata/labels/merged"}]`)},
		{"a failing JSON patch", 422, patch("", "json-patch", `[{"op": "test", "path": "/kind", "value": ""}]`)},
		{"a strategic patch", ifCustom(415, 200), patch("", "strategic-merge-patch", `{"metadata": {"labels": {"a": "b"}}}`)},
		{"a dry apply", 201, apply("fieldManager=a&dryRun=All", "first")},
		{"an apply", 201, apply("fieldManager=a", "first")},
		{"a conflicting apply", 409, apply("fieldManager=b", "second")},
		{"a forced apply", 200, apply("fieldManager=b&force=true", "second")},
	}
	if s.hasScale {
		steps = append(steps,
			step{"a scale", 200, patch("/scale", "merge-patch", `{"spec": {"replicas": 3}}`)},
			step{"a status patch", 200, patch("/status", "merge-patch", `{"status": {"replicas": 3}}`)})
	}
	return append(steps,
		step{"a dry delete", 200, remove("/one?dryRun=All", "")},
		step{"a delete of another object", 409, remove("/one", `{"preconditions": {"uid": "other"}}`)},
		step{"a delete", 200, remove("/one", `{"propagationPolicy": "Background"}`)},
		step{"a second delete", 404, remove("/one", "")},
		step{"a delete of a collection", 200, remove("?labelSelector=written", "")})
}

func (s sample) encode(t *testing.T, encoding, metadata string) []byte {
	manifest := "{metadata: " + metadata + ", " + strings.Join(strings.Fields(s.manifest[1:]), " ")
	body, err := yaml.YAMLToJSON([]byte(manifest))
	require.NoError(t, err)
	switch encoding {
	case yamlType:
		body, err = yaml.JSONToYAML(body)
	case cborType:
		var object map[string]any
		require.NoError(t, runtimejson.Unmarshal(body, &object))
		body, err = cbordirect.Marshal(object)
	case protobufType:
		var object runtime.Object
		object, err = runtime.Decode(scheme.Codecs.UniversalDeserializer(), body)
		require.NoError(t, err)
		body, err = runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), object)
	}
	require.NoError(t, err)
	return body
}

// uniqueValues matches UIDs, times and versions, which no two writes share.
var uniqueValues = regexp.MustCompile(`[0-9a-f-]{36}|\d{4}-\d\d-\d\dT[\d:]+Z|resourceVersion"?: ?"\d+"`)

func withoutUniqueValues(t *testing.T, answer reply) reply {
	if answer.Headers.Get("Content-Type") == protobufType {
		object, err := runtime.Decode(scheme.Codecs.UniversalDeserializer(), []byte(answer.Body))
		require.NoError(t, err)
		body, err := json.Marshal(object)
		require.NoError(t, err)
		answer.Body = string(body)
	}
	answer.Body = uniqueValues.ReplaceAllString(answer.Body, "unique")
	// A version may have more digits in the second run. The client has checked the length already.
	answer.Headers.Del("Content-Length")
	return answer
}
