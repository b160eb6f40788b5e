#!/usr/bin/env bash
# Builds the Java client and its tests, unless that is done, and prints their class path.
# Given a version of Spring Boot, it installs the client, and the path has that BOM's libraries.
set -euo pipefail
cd "$(dirname "$0")/../client/java"

# Tests that run in parallel share one build.
exec 9<pom.xml
flock 9

maven=(mvn --batch-mode --quiet)
built=target/built
jars=target/dependencies
if [[ ! -e $built || -n $(find pom.xml boot src ../../protos -newer $built) ]]; then
  ../../scripts/install_programs.sh java >&2
  "${maven[@]}" test-compile dependency:copy@agent dependency:build-classpath \
    -Dmdep.outputFile=$jars >&2
  touch $built
fi

if (($#)); then
  jars=target/dependencies-under-boot-$1
  if [[ ! $jars -nt $built ]]; then
    "${maven[@]}" install >&2
    "${maven[@]}" --file boot org.apache.maven.plugins:maven-dependency-plugin:3.11.0:build-classpath \
      -Dboot.version="$1" -Dpannier.version="$(sed -n 's/^version=//p' target/maven-archiver/pom.properties)" \
      -DexcludeArtifactIds=pannier-client -Dmdep.outputFile="$PWD/$jars" >&2
    touch "$jars"
  fi
fi
echo "$PWD/target/classes:$PWD/target/test-classes:$(<"$jars")"
