package lab

import (
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/clientcmd/api"
)

// Server is an API server of either kind, with clients that reach it directly as its administrator.
type Server struct {
	Address    string
	CA         *Authority
	Typed      kubernetes.Interface
	Dynamic    dynamic.Interface
	t          testing.TB
	adminToken string
}

func newServer(t testing.TB, address string, ca *Authority, adminToken string) *Server {
	server := &Server{Address: address, CA: ca, t: t, adminToken: adminToken}
	server.Typed = kubernetes.NewForConfigOrDie(server.Admin())
	server.Dynamic = dynamic.NewForConfigOrDie(server.Admin())
	return server
}

func (s *Server) Admin() *rest.Config {
	return s.WithToken(s.adminToken)
}

func (s *Server) WithToken(token string) *rest.Config {
	return newConfig("https://"+s.Address, s.CA, token)
}

func (s *Server) WithCertificate(user string) *rest.Config {
	issued := s.CA.Admin(user)
	config := s.WithToken("")
	config.CertData = issued.Certificate
	config.KeyData = issued.Key
	return config
}

// Apply applies each object of a YAML stream in turn. It waits for a new CRD to be served.
func (s *Server) Apply(manifests string) {
	for _, object := range Objects(s.t, manifests) {
		resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
		client := s.Dynamic.Resource(resource).Namespace(object.GetNamespace())
		options := metav1.ApplyOptions{FieldManager: "lab", Force: true}
		_, err := client.Apply(s.t.Context(), object.GetName(), object, options)
		require.NoError(s.t, err, "%s %s", object.GetKind(), object.GetName())
		if object.GetKind() == "CustomResourceDefinition" {
			s.waitUntilServed(object)
		}
	}
}

// ApplyFile applies a file of this repository.
func (s *Server) ApplyFile(path string) {
	manifests, err := os.ReadFile(Repository(path))
	require.NoError(s.t, err)
	s.Apply(string(manifests))
}

func (s *Server) waitUntilServed(crd *unstructured.Unstructured) {
	plural, group, _ := strings.Cut(crd.GetName(), ".")
	versions, _, _ := unstructured.NestedSlice(crd.Object, "spec", "versions")
	root := "/apis/" + group + "/" + versions[0].(map[string]any)["name"].(string)
	Eventually(s.t, "a CRD to be served", func() error {
		return errors.Join(Get(s.t, s.Admin(), root), Get(s.t, s.Admin(), root+"/"+plural))
	})
}

// Objects parses a YAML stream.
func Objects(t testing.TB, manifests string) []*unstructured.Unstructured {
	var objects []*unstructured.Unstructured
	decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(manifests))
	for {
		object := &unstructured.Unstructured{}
		err := decoder.Decode(object)
		if errors.Is(err, io.EOF) {
			return objects
		}
		require.NoError(t, err)
		objects = append(objects, object)
	}
}

// Kubeconfig writes the server, CA and credential of a configuration as a kubeconfig.
func Kubeconfig(t testing.TB, config *rest.Config) []byte {
	kubeconfig, err := clientcmd.Write(api.Config{
		CurrentContext: "lab",
		Contexts:       map[string]*api.Context{"lab": {Cluster: "lab", AuthInfo: "lab"}},
		Clusters:       map[string]*api.Cluster{"lab": {Server: config.Host, CertificateAuthorityData: config.CAData}},
		AuthInfos: map[string]*api.AuthInfo{"lab": {
			Token:                 config.BearerToken,
			TokenFile:             config.BearerTokenFile,
			ClientCertificateData: config.CertData,
			ClientKeyData:         config.KeyData,
		}},
	})
	require.NoError(t, err)
	return kubeconfig
}

func newConfig(host string, ca *Authority, token string) *rest.Config {
	return &rest.Config{
		Host:            host,
		BearerToken:     token,
		TLSClientConfig: rest.TLSClientConfig{CAData: ca.PEM},
		QPS:             -1,
		WarningHandler:  rest.NoWarnings{},
	}
}
