package lab

import (
	"crypto/rand"
	"fmt"
	"strings"

	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// AllRules allows everything.
const AllRules = `
- {apiGroups: ["*"], resources: ["*"], verbs: ["*"]}
- {nonResourceURLs: ["*"], verbs: ["*"]}`

// Account is a ServiceAccount in the namespace default.
type Account struct {
	Name, User, Token string
	cluster           *Cluster
}

// NewAccount creates a ServiceAccount with these rules everywhere, and waits until they are in force.
func (c *Cluster) NewAccount(rules string) *Account {
	name := "account-" + strings.ToLower(rand.Text()[:8])
	// Nothing else grants the first rule. Once it is in force, the authorizer has caught up.
	c.Apply(fmt.Sprintf(`
apiVersion: v1
kind: ServiceAccount
metadata: {name: %[1]s, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: %[1]s}
rules:
- {apiGroups: [lab], resources: [%[1]s], verbs: [get]}%[2]s
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: %[1]s}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: %[1]s}
subjects: [{kind: ServiceAccount, name: %[1]s, namespace: default}]`, name, rules))
	user := "system:serviceaccount:default:" + name
	c.WaitUntilAllowed(user, authorizationv1.ResourceAttributes{Group: "lab", Resource: name, Verb: "get"})
	return &Account{Name: name, User: user, Token: c.Token("default", name), cluster: c}
}

// Revoke deletes the account, and waits until the API server refuses its token. The API server
// remembers a good token for ten seconds.
func (a *Account) Revoke() {
	c := a.cluster
	err := c.Typed.CoreV1().ServiceAccounts("default").Delete(c.t.Context(), a.Name, metav1.DeleteOptions{})
	require.NoError(c.t, err)
	Until(c.t, "a revoked token to get 401", func() bool {
		return apierrors.IsUnauthorized(Get(c.t, c.WithToken(a.Token), "/api"))
	})
}

// Token returns a token of an existing ServiceAccount.
func (c *Cluster) Token(namespace, name string, audiences ...string) string {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{Audiences: audiences}}
	accounts := c.Typed.CoreV1().ServiceAccounts(namespace)
	answer, err := accounts.CreateToken(c.t.Context(), name, request, metav1.CreateOptions{})
	require.NoError(c.t, err)
	return answer.Status.Token
}

func (c *Cluster) Allows(user string, attributes authorizationv1.ResourceAttributes) bool {
	review := &authorizationv1.SubjectAccessReview{
		Spec: authorizationv1.SubjectAccessReviewSpec{User: user, ResourceAttributes: &attributes},
	}
	answer, err := c.Typed.AuthorizationV1().SubjectAccessReviews().Create(c.t.Context(), review, metav1.CreateOptions{})
	require.NoError(c.t, err)
	return answer.Status.Allowed
}

func (c *Cluster) WaitUntilAllowed(user string, attributes authorizationv1.ResourceAttributes) {
	Until(c.t, "a grant to take effect", func() bool { return c.Allows(user, attributes) })
}
