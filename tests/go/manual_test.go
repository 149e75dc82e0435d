package tests

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"fleetgate.dev/tests/lab"
)

// TestTheManualsSnippetsComeFromTestedFiles looks for each snippet in the file that the manual
// links to last before it.
func TestTheManualsSnippetsComeFromTestedFiles(t *testing.T) {
	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	manual, err := os.ReadFile(lab.Repository("docs/guides/controller.md"))
	require.NoError(t, err)
	var languages []string
	for _, at := range regexp.MustCompile("(?s)```(go|rust|python)\n(.*?)```").FindAllSubmatchIndex(manual, -1) {
		links := regexp.MustCompile(`\]\(\.\./\.\./(.*?)\)`).FindAllSubmatch(manual[:at[0]], -1)
		require.NotEmpty(t, links)
		path := string(links[len(links)-1][1])
		source, err := os.ReadFile(lab.Repository(path))
		require.NoError(t, err)
		require.Contains(t, words(string(source)), words(string(manual[at[4]:at[5]])), path)
		languages = append(languages, string(manual[at[2]:at[3]]))
	}
	require.Subset(t, languages, []string{"go", "rust", "python"})
}
